"""How a report file holds its curves, which are most of it: those of all classes joined, and compressed."""

import base64
import math
import zlib
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from lightning_evalkit.report.curves import GRID, Curve
from lightning_evalkit.report.field_types import (
    INTEGER,
    NUMBER_ARRAY,
    TEXT,
    Choice,
    Field,
    FieldType,
    ListOf,
    Nullable,
    SchemaError,
    Struct,
)

# A reader unpacks no more than this for each byte, so a small file cannot ask for gigabytes.
_MAX_COMPRESSION = 64
_WIDTHS = (1, 2, 4, 8)
_UNSIGNED = [f"u{width}" for width in _WIDTHS]
_NUMBER_TYPE = Choice(*_UNSIGNED, *(f"i{width}" for width in _WIDTHS), "f2", "f4", "f8")
_COMPRESSED_FIELDS = Struct(
    {
        "dtype": Field(_NUMBER_TYPE),
        "shape": Field(ListOf(INTEGER)),
        "stored_as": Field(_NUMBER_TYPE),
        "zlib": Field(TEXT),
    }
)


class CompressedArray(FieldType):
    """An array of numbers, as little-endian bytes through zlib and base64. Nothing is rounded.

    Counts along a curve grow slowly. So an unsigned type is stored as each value's difference from the one before,
    which wraps around, with the lowest bytes of all values first, then the next bytes, and so on.
    """

    def write(self, value: np.ndarray) -> dict[str, Any]:
        stored_dtype = value.dtype
        if stored_dtype.kind == "i" and value.min(initial=0) >= 0:
            stored_dtype = np.min_scalar_type(value.max(initial=0))
        flat: np.ndarray = value.astype(stored_dtype.newbyteorder("<")).ravel()
        if stored_dtype.kind == "u":
            flat[1:] -= flat[:-1]
            flat = flat.view(np.uint8).reshape(-1, stored_dtype.itemsize).T
        return {
            "dtype": value.dtype.str[1:],
            "shape": value.shape,
            "stored_as": stored_dtype.str[1:],
            "zlib": base64.b64encode(_compress(flat.tobytes())).decode(),
        }

    def read(self, stored: Any, where: str) -> np.ndarray:
        fields = _COMPRESSED_FIELDS.read(stored, where)
        stored_dtype = np.dtype("<" + fields["stored_as"])
        compressed = base64.b64decode(fields["zlib"], validate=True)
        content = _decompress(compressed, math.prod(fields["shape"]) * stored_dtype.itemsize, where)
        flat = np.frombuffer(content, stored_dtype)
        if stored_dtype.kind == "u":
            by_value = flat.view(np.uint8).reshape(stored_dtype.itemsize, -1).T.copy()
            flat = np.cumsum(by_value.view(stored_dtype), dtype=stored_dtype)
        return flat.astype(fields["dtype"]).reshape(fields["shape"])


def _compress(content: bytes) -> bytes:
    compressed = zlib.compress(content, 1)
    if len(content) <= _MAX_COMPRESSION * len(compressed):
        return compressed
    # This takes at least one bit for each byte.
    compressor = zlib.compressobj(1, strategy=zlib.Z_HUFFMAN_ONLY)
    return compressor.compress(content) + compressor.flush()


def _decompress(compressed: bytes, size: int, where: str) -> bytes:
    if not 0 <= size <= _MAX_COMPRESSION * len(compressed):
        raise SchemaError(f"{where} does not match its shape")
    decompressor = zlib.decompressobj()
    try:
        content = decompressor.decompress(compressed, size + 1)
    except zlib.error:
        raise SchemaError(f"{where} does not match its checksum") from None
    if len(content) != size or not decompressor.eof:
        raise SchemaError(f"{where} does not match its shape")
    return content


_COMPRESSED_ARRAY = CompressedArray()
_JOINED_CURVES = Struct(
    {
        # One entry for each curve.
        "classes": Field(ListOf(TEXT)),
        "num_points": Field(NUMBER_ARRAY),
        "positives": Field(NUMBER_ARRAY),
        "negatives": Field(NUMBER_ARRAY),
        "grids": Field(Nullable(_COMPRESSED_ARRAY)),
        # The points of one curve after another. The counts are `[points, 2]`: above the threshold, and at or above it.
        "thresholds": Field(_COMPRESSED_ARRAY),
        "tp": Field(_COMPRESSED_ARRAY),
        "fp": Field(_COMPRESSED_ARRAY),
        "logits": Field(Nullable(_COMPRESSED_ARRAY), default=None),
    }
)


class StoredCurves(FieldType):
    """`Report.curves`, as a list with one entry for each run of curves whose arrays have the same types.

    Files can also hold a JSON object with a curve for each class, as all of version 1 do. `by_class` reads that.
    """

    def __init__(self, by_class: FieldType) -> None:
        self._by_class = by_class

    def write(self, value: dict[str, Curve]) -> list[Any]:
        runs = groupby(value.items(), lambda item: _array_types(item[1]))
        return [_JOINED_CURVES.write(_join(dict(run))) for _, run in runs]

    def read(self, stored: Any, where: str) -> dict[str, Curve]:
        if isinstance(stored, dict):
            return self._by_class.read(stored, where)
        curves: dict[str, Curve] = {}
        for joined in ListOf(_JOINED_CURVES).read(stored, where):
            curves |= _split(joined, where)
        return curves


def _array_types(curve: Curve) -> tuple[Any, ...]:
    return curve.thresholds.dtype, curve.tp.dtype, curve.fp.dtype, curve.grid is None, curve.logits is None


def _join(by_class: dict[str, Curve]) -> dict[str, Any]:
    curves = list(by_class.values())

    def column(name: str) -> np.ndarray:
        return np.concatenate([getattr(curve, name) for curve in curves])

    return {
        "classes": list(by_class),
        "num_points": np.array([len(curve.thresholds) for curve in curves]),
        "positives": np.array([curve.positives for curve in curves]),
        "negatives": np.array([curve.negatives for curve in curves]),
        "grids": None if curves[0].grid is None else column("grid").reshape(len(curves), -1),
        "thresholds": column("thresholds"),
        "tp": np.stack([column("tp_above"), column("tp")], 1),
        "fp": np.stack([column("fp_above"), column("fp")], 1),
        "logits": None if curves[0].logits is None else column("logits"),
    }


def _split(joined: dict[str, Any], where: str) -> dict[str, Curve]:
    classes = joined["classes"]
    total = joined["num_points"].sum()
    shapes = dict.fromkeys(("num_points", "positives", "negatives"), (len(classes),))
    expected = {
        **shapes,
        "grids": (len(classes), len(GRID)),
        "thresholds": (total,),
        "tp": (total, 2),
        "fp": (total, 2),
        "logits": (total,),
    }
    fits = all(joined[name] is None or joined[name].shape == shape for name, shape in expected.items())
    if not fits or joined["num_points"].min(initial=0) < 0:
        raise SchemaError(f"the parts of {where} do not fit together")

    tp_above, tp = joined["tp"].T.copy()
    fp_above, fp = joined["fp"].T.copy()
    bounds = [0, *np.cumsum(joined["num_points"]).tolist()]
    curves = {}
    for index, (start, stop) in enumerate(pairwise(bounds)):
        curves[classes[index]] = Curve(
            thresholds=joined["thresholds"][start:stop],
            tp=tp[start:stop],
            fp=fp[start:stop],
            tp_above=tp_above[start:stop],
            fp_above=fp_above[start:stop],
            positives=float(joined["positives"][index]),
            negatives=float(joined["negatives"][index]),
            grid=None if joined["grids"] is None else joined["grids"][index],
            logits=None if joined["logits"] is None else joined["logits"][start:stop],
        )
    return curves
