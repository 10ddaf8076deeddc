"""What a fit logs and says when one pass cannot be evaluated. The fit itself goes on."""

import math
import re

from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.lightning.callback_options import CallbackOptions
from lightning_evalkit.metrics.base import supported_metrics
from lightning_evalkit.metrics.collection import MetricCollection
from lightning_evalkit.metrics.confusion_matrix import ConfusionMatrix
from lightning_evalkit.writers.names import key_part
from lightning_evalkit.writers.scalars import TEMPERATURE_KEYS, THRESHOLD_KEY, per_class_key, worst_slice_key


def expected_nans(options: CallbackOptions, stage: str, input_format: InputFormat | None) -> dict[str, float]:
    """NaN for each key that the pass might have logged, where no earlier pass shows which.

    A key too many does no harm, but a checkpoint or scheduler raises if the key that it monitors is missing.
    """
    collection = MetricCollection(options.metrics, options.for_stage(stage, inferred={}))
    metrics = collection.metrics
    if input_format is not None:
        metrics, _ = supported_metrics(metrics, input_format)
    metrics = {name: metric for name, metric in metrics.items() if not isinstance(metric, ConfusionMatrix)}
    keys = list(TEMPERATURE_KEYS) if collection.options.calibrate else []
    if collection.tuning_goal is not None:
        metrics |= {f"{name}_tuned": metric for name, metric in collection.tuning_goal.metrics.items()}
        keys.append(THRESHOLD_KEY)
    for name, metric in metrics.items():
        keys.append(key_part(name))
        if input_format is None:
            continue
        keys += [worst_slice_key(group, name) for group in input_format.groups]
        if options.per_class or metric.options.average is None:
            keys += [per_class_key(name, class_name) for class_name in metric.per_class_names(input_format)]
    return dict.fromkeys(keys, math.nan)


def failure_warning(cause: str) -> tuple[str, str]:
    """The warning's topic and text. Causes that differ only in their counts have the same topic."""
    topic = re.sub(r"[\d,]+|s\b", "", cause)
    text = (
        f"{cause} This epoch's metrics are logged as NaN, and the fit goes on. If it happens again, they are NaN "
        "without another warning."
    )
    return topic, text
