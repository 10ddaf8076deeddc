"""The format of the tab's record: every field of its header and its content, with its type and its default.

The server checks each record against this, so the JavaScript gets the newest version only, with all fields.

To add a field:

1. Write it in `report/view/content.py`.
2. Add one line here, with a default if old records can do without the field.
3. Add a `RecordMigration` to `migrations.py`. That raises the record's version.
4. Save a small sample of the new version in `tests/dashboard/`.
"""

import math
from typing import Any

from lightning_evalkit.report.field_types import (
    BOOLEAN,
    INTEGER,
    TEXT,
    DictOf,
    Field,
    FieldType,
    ListOf,
    Nullable,
    OneOrListOf,
    PairOf,
    Scalar,
    Struct,
)
from lightning_evalkit.report.schema import SCORE_TYPE, TASK

NUMBER = Scalar("a number", int, float)
# A metric's value. NaN is null, and infinity is the text "Infinity" or "-Infinity".
SCORE = Nullable(Scalar("a number", int, float, str))


class NumberList(FieldType):
    """A list of numbers. It checks a long list several times quicker than `ListOf(NUMBER)`."""

    def read(self, stored: Any, where: str) -> list[Any]:
        if isinstance(stored, list) and set(map(type, stored)) <= {int, float} and math.isfinite(sum(stored)):
            return stored
        return ListOf(NUMBER).read(stored, where)


NUMBERS = NumberList()

HEADER_METRIC = Struct(
    {
        "name": Field(TEXT),
        "value": Field(SCORE),
        # Whether higher is better.
        "higher": Field(BOOLEAN),
        # If set, nearer to this value is better, whatever "higher" says.
        "best": Field(Nullable(NUMBER), default=None),
        "interval": Field(Nullable(PairOf(SCORE)), default=None),
    }
)

HEADER = Struct(
    {
        "stage": Field(TEXT),
        "loader": Field(Nullable(TEXT), default=None),
        "epoch": Field(Nullable(INTEGER), default=None),
        # The loader's index in its stage.
        "position": Field(INTEGER, default=0),
        "samples": Field(INTEGER),
        "metrics": Field(ListOf(HEADER_METRIC)),
        # `origin.py` describes the rest.
        "global_step": Field(Nullable(INTEGER), default=None),
        "batch": Field(Nullable(INTEGER), default=None),
        "batches": Field(Nullable(INTEGER), default=None),
        "checkpoint": Field(Nullable(TEXT), default=None),
        "checkpoint_step": Field(Nullable(INTEGER), default=None),
        "hyperparameters": Field(Nullable(DictOf(Scalar("a number or text", int, float, str))), default=None),
    }
)

# The low ends of the intervals of all classes, and then their high ends.
CLASS_INTERVALS = Nullable(PairOf(ListOf(SCORE)))

ENTITY_TYPES = Struct(
    {
        "names": Field(ListOf(TEXT)),
        "values": Field(ListOf(SCORE)),
        "support": Field(NUMBERS),
        "intervals": Field(CLASS_INTERVALS, default=None),
    }
)

RESULT = Struct(
    {
        "name": Field(TEXT),
        "higher": Field(BOOLEAN),
        "best": Field(Nullable(NUMBER), default=None),
        "average": Field(Nullable(TEXT), default=None),
        "interval_method": Field(Nullable(TEXT), default=None),
        "error_bound": Field(SCORE, default=None),
        "per_class": Field(Nullable(ListOf(SCORE)), default=None),
        "class_intervals": Field(CLASS_INTERVALS, default=None),
        "entity_types": Field(Nullable(ENTITY_TYPES), default=None),
    }
)

RELIABILITY = Struct(
    {
        "predicted": Field(ListOf(SCORE)),
        "observed": Field(ListOf(SCORE)),
        "count": Field(NUMBERS),
    }
)

CALIBRATION_QUALITY = Struct(
    {"log_loss": Field(SCORE), "calibration_error": Field(SCORE), "reliability": Field(RELIABILITY)}
)

CALIBRATION = Struct(
    {
        "temperature": Field(NUMBER),
        # Whether the rest of the content has the temperature.
        "applied": Field(BOOLEAN),
        "scores": Field(SCORE_TYPE),
        "uncalibrated_threshold": Field(Nullable(OneOrListOf(NUMBER)), default=None),
        "before": Field(CALIBRATION_QUALITY),
        "after": Field(CALIBRATION_QUALITY),
    }
)

DECISION_CURVE = Struct(
    {"class": Field(INTEGER), "thresholds": Field(NUMBERS), "model": Field(NUMBERS), "treat_all": Field(NUMBERS)}
)

TUNED_POINT = Struct(
    {"threshold": Field(NUMBER), "logit": Field(SCORE, default=None), "tp": Field(NUMBER), "fp": Field(NUMBER)}
)

CURVE = Struct(
    {
        # An index into the content's `classes`.
        "class": Field(INTEGER),
        "reliability": Field(Nullable(RELIABILITY), default=None),
        "thresholds": Field(NUMBERS),
        # For each threshold, the logit that is shown in its place, or null.
        "logits": Field(Nullable(ListOf(SCORE)), default=None),
        "tuned": Field(Nullable(TUNED_POINT), default=None),
        # The positives and negatives at or above each threshold, and those exactly at it.
        "tp": Field(NUMBERS),
        "fp": Field(NUMBERS),
        "tp_tied": Field(NUMBERS),
        "fp_tied": Field(NUMBERS),
        # Whether the thresholds include every multiple of 0.01.
        "grid": Field(BOOLEAN),
        "positives": Field(NUMBER),
        "negatives": Field(NUMBER),
    }
)

CONFUSION = Struct(
    {
        # For each stored cell, row by row, its distance from the stored cell before it.
        "gaps": Field(NUMBERS),
        "counts": Field(NUMBERS),
        "true_totals": Field(NUMBERS),
        "predicted_totals": Field(NUMBERS),
        "largest_left_out": Field(NUMBER, default=0),
    }
)

SLICE = Struct(
    {
        "name": Field(TEXT),
        "samples": Field(INTEGER),
        "units": Field(Nullable(INTEGER), default=None),
        # For each of the header's metrics, `[value]` or `[value, low, high]`.
        "metrics": Field(ListOf(ListOf(SCORE))),
        # The positions of the metrics that this slice cannot measure, such as recall without positives.
        "uninformative": Field(ListOf(INTEGER), default=[]),
    }
)

SLICE_GROUP = Struct({"group": Field(TEXT), "rows": Field(ListOf(SLICE))})

# The codes are those of `report/codes.py`. A note from version 1 has none.
FINDING = Struct({"code": Field(TEXT), "text": Field(TEXT)})
NOTE = Struct({"code": Field(Nullable(TEXT)), "text": Field(TEXT)})

MISTAKE = Struct(
    {
        "id": Field(TEXT),
        "true": Field(TEXT),
        "predicted": Field(TEXT),
        "confidence": Field(SCORE),
        "margin": Field(SCORE, default=None),
        # A PNG or JPEG file, in base64.
        "image": Field(Nullable(TEXT), default=None),
        "text": Field(Nullable(TEXT), default=None),
    }
)

CONTENT = Struct(
    {
        "task": Field(TASK),
        "scores": Field(SCORE_TYPE),
        "rows": Field(INTEGER),
        "units": Field(Nullable(INTEGER), default=None),
        # "mean" or "max" if the samples are pooled units.
        "aggregate": Field(Nullable(TEXT), default=None),
        "classes": Field(ListOf(TEXT)),
        "support": Field(NUMBERS),
        "confidence": Field(Nullable(NUMBER), default=None),
        "threshold": Field(Nullable(OneOrListOf(NUMBER)), default=None),
        "tuned_threshold": Field(Nullable(OneOrListOf(NUMBER)), default=None),
        "results": Field(ListOf(RESULT)),
        "curves": Field(ListOf(CURVE), default=[]),
        # How many curves the report has. With very many classes, `curves` holds fewer.
        "all_curves": Field(INTEGER, default=0),
        "reliability": Field(Nullable(RELIABILITY), default=None),
        "calibration": Field(Nullable(CALIBRATION), default=None),
        "decision_curves": Field(ListOf(DECISION_CURVE), default=[]),
        "confusion": Field(Nullable(CONFUSION), default=None),
        # For each label, `[tn, fp, fn, tp]`.
        "label_confusion": Field(Nullable(ListOf(NUMBERS)), default=None),
        "slices": Field(ListOf(SLICE_GROUP), default=[]),
        "findings": Field(ListOf(FINDING), default=[]),
        "notes": Field(ListOf(NOTE), default=[]),
        "mistakes": Field(ListOf(MISTAKE), default=[]),
    }
)
