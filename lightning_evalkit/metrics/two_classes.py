"""With two classes, F1 and its relatives have two usual meanings: the positive class, or the mean of both."""

from collections.abc import Mapping

from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.tasks import Binary, Multiclass
from lightning_evalkit.metrics.accuracy import Accuracy
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.count_metric import AllClassesMetric, CountMetric
from lightning_evalkit.metrics.dice import Dice
from lightning_evalkit.options import DEFAULT


def with_default_average(metrics: Mapping[str, Metric]) -> list[str]:
    """The names of the count metrics that have a value for each class, and whose average was not chosen."""
    return [
        name
        for name, metric in metrics.items()
        if isinstance(metric, CountMetric)
        and not isinstance(metric, Accuracy | AllClassesMetric)
        and _leaves_average_open(metric)
    ]


def _leaves_average_open(metric: Metric) -> bool:
    return metric.options.average == DEFAULT and metric.options.labels is None


def is_two_class_multiclass(input_format: InputFormat) -> bool:
    """Whether a macro average is the mean of two classes, as it is for two logits."""
    return input_format.task == Multiclass(2) and input_format.ignored_class is None


def describe_two_class_average(input_format: InputFormat, metrics: Mapping[str, Metric]) -> str | None:
    """Says which of the two meanings applies, for two logits and for predicted labels.

    `metrics` are those of a `MetricCollection`. It is None for other inputs, and if the user has chosen the average.
    """
    names = with_default_average(metrics)
    names += [name for name, metric in metrics.items() if isinstance(metric, Dice) and _leaves_average_open(metric)]
    if not names:
        return None
    subject = f"{names[0]} is" if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]} are"
    if is_two_class_multiclass(input_format):
        positive = input_format.class_names()[1]
        return (
            f"Here {subject} the macro average over the two classes. For the positive class {positive!r} alone, "
            'set task="binary".'
        )
    if isinstance(input_format.task, Binary) and input_format.score_columns != 1:
        positive = input_format.class_names()[1]
        return (
            f"Here {subject} of the positive class {positive!r} alone. For the macro average over the two classes, "
            'set average="macro".'
        )
    return None
