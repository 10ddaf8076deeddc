"""What differs between binary, multiclass and multilabel tasks when a report is shown."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TaskDisplay:
    """How the reports of one task are shown.

    Attributes:
        class_word: What one of the report's `class_names` is called.
        classes_word: The plural of `class_word`.
        has_positive_class: Whether the metrics and the curve describe the second of two classes only.
    """

    class_word: str
    classes_word: str
    has_positive_class: bool


TASK_DISPLAYS = {
    "binary": TaskDisplay("class", "classes", has_positive_class=True),
    "multiclass": TaskDisplay("class", "classes", has_positive_class=False),
    "multilabel": TaskDisplay("label", "labels", has_positive_class=False),
}
