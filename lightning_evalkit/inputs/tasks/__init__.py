"""One object for each task. It holds what differs between binary, multiclass and multilabel classification."""

from lightning_evalkit.inputs.tasks.base import POSITIVE_CLASS, Task
from lightning_evalkit.inputs.tasks.binary_and_multilabel import Binary, Multilabel
from lightning_evalkit.inputs.tasks.multiclass import Multiclass

TASKS: dict[str, type[Task]] = {task.name: task for task in (Binary, Multiclass, Multilabel)}

__all__ = ["POSITIVE_CLASS", "TASKS", "Binary", "Multiclass", "Multilabel", "Task"]
