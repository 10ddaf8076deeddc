"""Data moves one way, and imports follow it backwards only."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import lightning_evalkit

PACKAGE = Path(lightning_evalkit.__file__).parent
ROOMS = [
    "messages",
    "report",
    "dashboard",
    "writers",
    "work",
    "arrays",
    "options",
    "sync",
    "formulas",
    "batch",
    "states",
    "merging",
    "sampling",
    "metrics",
    "analysis",
    "evaluation",
    "comparison",
    "evaluator",
    "lightning",
    "cli",
    "__main__",
    "__init__",
]
# Report.save_html loads the view when it is called.
BACKWARDS = {("report/report.py", "dashboard")}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_keep_their_order():
    for path in PACKAGE.rglob("*.py"):
        place = path.relative_to(PACKAGE)
        room = place.parts[0].removesuffix(".py")
        for name in imports(path):
            top, _, rest = name.partition(".")
            assert top not in ("torchmetrics", "sklearn"), place
            assert top not in ("lightning", "pytorch_lightning") or room == "lightning", place
            assert not name.startswith("torch.distributed") or room == "sync", place
            if top == "lightning_evalkit" and (place.as_posix(), other := rest.split(".")[0]) not in BACKWARDS:
                assert ROOMS.index(other) <= ROOMS.index(room), f"{place} imports {name}"


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("from lightning_evalkit import Evaluator, F1Score, compare", ["lightning", "torchmetrics", "tensorboard"]),
        ("from lightning_evalkit import Report; import lightning_evalkit.cli", ["torch"]),
    ],
)
def test_nothing_heavy_loads_unasked(code, absent):
    check = f"{code}\nimport sys\nassert not sys.modules.keys() & set({absent})"
    subprocess.run([sys.executable, "-c", check], check=True, timeout=120)


def test_every_public_name_loads():
    assert all(getattr(lightning_evalkit, name).__doc__ for name in lightning_evalkit.__all__)
