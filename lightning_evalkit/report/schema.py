"""The format of a saved report: every stored field, with its type and its default.

To add a field:

1. Add it to its class, in `data.py` or `records.py`.
2. Add one line here, with a default if old files can do without the field.
3. Add a function to `MIGRATIONS` in `migrations.py`. That raises the format's version.
4. Save a small sample of the new version in `tests/core/stored/`.
"""

from functools import cache

from lightning_evalkit.report.curves import Curve, DecisionCurve, Reliability
from lightning_evalkit.report.data import ReportData
from lightning_evalkit.report.field_types import (
    ANY_JSON,
    BOOLEAN,
    FLOAT,
    INTEGER,
    NUMBER_ARRAY,
    PACKED_ARRAY,
    TEXT,
    Choice,
    DictOf,
    Field,
    IntegerOrNan,
    ListOf,
    Nullable,
    OneOrListOf,
    PairOf,
    Scalar,
    ShortText,
    SmallImage,
    Struct,
)
from lightning_evalkit.report.records import (
    Calibration,
    CalibrationQuality,
    Confusion,
    EntityResults,
    Mistake,
    Predictions,
    Result,
)
from lightning_evalkit.report.stored_curves import StoredCurves
from lightning_evalkit.report.tasks import TASK_DISPLAYS

TASK = Choice(*TASK_DISPLAYS)
SCORE_TYPE = Choice("logits", "probabilities", "labels")
# What a mistake shows of its input. These limits are above those of what is written, so that it can grow.
THUMBNAIL = SmallImage(max_bytes=2**15, max_side=256)
INPUT_TEXT = ShortText(max_characters=2000)

RECIPE = Struct(
    {
        "class": Field(TEXT),
        "options": Field(DictOf(ANY_JSON)),
        # The tuned thresholds as probabilities, and then as logits.
        "tuned": Field(Nullable(PairOf(ListOf(FLOAT))), default=None),
    }
)

ENTITY_RESULTS = Struct(
    {
        "names": Field(ListOf(TEXT)),
        "values": Field(NUMBER_ARRAY),
        "support": Field(NUMBER_ARRAY),
        "intervals": Field(Nullable(NUMBER_ARRAY), default=None),
    },
    build=EntityResults,
)

RESULT = Struct(
    {
        "value": Field(Nullable(FLOAT)),
        "per_class": Field(Nullable(NUMBER_ARRAY), default=None),
        "higher_is_better": Field(BOOLEAN, default=True),
        "average": Field(Nullable(TEXT), default=None),
        "interval": Field(Nullable(PairOf(FLOAT)), default=None),
        "interval_method": Field(Nullable(TEXT), default=None),
        "error_bound": Field(Nullable(FLOAT), default=None),
        "informative": Field(BOOLEAN, default=True),
        "recipe": Field(Nullable(RECIPE), default=None),
        "per_class_intervals": Field(Nullable(NUMBER_ARRAY), default=None),
        "entity_types": Field(Nullable(ENTITY_RESULTS), default=None),
        "best_value": Field(Nullable(FLOAT), default=None),
    },
    build=Result,
)

CURVE = Struct(
    {
        "thresholds": Field(PACKED_ARRAY),
        "tp": Field(PACKED_ARRAY),
        "fp": Field(PACKED_ARRAY),
        "tp_above": Field(PACKED_ARRAY),
        "fp_above": Field(PACKED_ARRAY),
        "positives": Field(FLOAT),
        "negatives": Field(FLOAT),
        "grid": Field(Nullable(PACKED_ARRAY), default=None),
        "logits": Field(Nullable(PACKED_ARRAY), default=None),
    },
    build=Curve,
)

CONFUSION = Struct(
    {
        "true": Field(NUMBER_ARRAY),
        "predicted": Field(NUMBER_ARRAY),
        "count": Field(NUMBER_ARRAY),
    },
    build=Confusion,
)

RELIABILITY = Struct(
    {
        "predicted": Field(NUMBER_ARRAY),
        "observed": Field(NUMBER_ARRAY),
        "count": Field(NUMBER_ARRAY),
    },
    build=Reliability,
)

CALIBRATION_QUALITY = Struct(
    {
        "log_loss": Field(FLOAT),
        "calibration_error": Field(FLOAT),
        "reliability": Field(RELIABILITY),
    },
    build=CalibrationQuality,
)

CALIBRATION = Struct(
    {
        "before": Field(CALIBRATION_QUALITY),
        "after": Field(CALIBRATION_QUALITY),
        "applied": Field(BOOLEAN),
        "scores": Field(SCORE_TYPE),
        "uncalibrated_threshold": Field(Nullable(OneOrListOf(FLOAT)), default=None),
    },
    build=Calibration,
)

DECISION_CURVE = Struct(
    {
        "thresholds": Field(PACKED_ARRAY),
        "model": Field(PACKED_ARRAY),
        "treat_all": Field(PACKED_ARRAY),
    },
    build=DecisionCurve,
)

MISTAKE = Struct(
    {
        "id": Field(Scalar("a whole number or text", int, str)),
        "true": Field(TEXT),
        "predicted": Field(TEXT),
        "confidence": Field(FLOAT),
        "margin": Field(Nullable(FLOAT), default=None),
        "image": Field(Nullable(THUMBNAIL), default=None),
        "text": Field(Nullable(INPUT_TEXT), default=None),
    },
    build=Mistake,
)

PREDICTIONS = Struct(
    {
        "target": Field(PACKED_ARRAY),
        "scores": Field(Nullable(PACKED_ARRAY), default=None),
        "predicted": Field(Nullable(PACKED_ARRAY), default=None),
        "valid": Field(Nullable(PACKED_ARRAY), default=None),
        "weights": Field(Nullable(PACKED_ARRAY), default=None),
        "sample_rows": Field(Nullable(PACKED_ARRAY), default=None),
        "ids": Field(Nullable(PACKED_ARRAY), default=None),
        "groups": Field(DictOf(PACKED_ARRAY), default={}),
        "units": Field(Nullable(PACKED_ARRAY), default=None),
    },
    build=Predictions,
)

REPORT_FIELDS = {
    "task": Field(TASK),
    "scores": Field(SCORE_TYPE),
    "num_samples": Field(INTEGER),
    "num_rows": Field(INTEGER),
    "num_units": Field(Nullable(INTEGER), default=None),
    "aggregate": Field(Nullable(Choice("mean", "max")), default=None),
    "class_names": Field(ListOf(TEXT)),
    "support": Field(NUMBER_ARRAY),
    "results": Field(DictOf(RESULT)),
    "curves": Field(StoredCurves(by_class=DictOf(CURVE)), default={}),
    "confusion": Field(Nullable(CONFUSION), default=None),
    "label_confusion": Field(Nullable(NUMBER_ARRAY), default=None),
    "reliability": Field(Nullable(RELIABILITY), default=None),
    "ignore_index": Field(Nullable(IntegerOrNan()), default=None),
    "flattened": Field(BOOLEAN, default=False),
    "threshold": Field(Nullable(OneOrListOf(FLOAT)), default=None),
    "tuned_threshold": Field(Nullable(OneOrListOf(FLOAT)), default=None),
    "tuned_confusion": Field(Nullable(NUMBER_ARRAY), default=None),
    "temperature": Field(Nullable(FLOAT), default=None),
    "calibration": Field(Nullable(CALIBRATION), default=None),
    "decision_curves": Field(DictOf(DECISION_CURVE), default={}),
    "confidence": Field(Nullable(FLOAT), default=None),
    "findings": Field(ListOf(TEXT), default=[]),
    "finding_codes": Field(ListOf(TEXT), default=[]),
    "mistakes": Field(ListOf(MISTAKE), default=[]),
    "notes": Field(DictOf(TEXT), default={}),
    "predictions": Field(Nullable(PREDICTIONS), default=None),
    "ids_are_indices": Field(BOOLEAN, default=False),
}


@cache
def report_schema(report_class: type[ReportData]) -> Struct:
    """`REPORT_FIELDS`, and the field `slices`, which holds a report for each value of each group."""
    schema = Struct(dict(REPORT_FIELDS), build=report_class)
    schema.fields["slices"] = Field(DictOf(DictOf(schema)), default={})
    return schema
