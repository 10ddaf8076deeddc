"""The rules of docs/architecture.md hold."""

import ast
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import lightning_evalkit

PACKAGE = Path(lightning_evalkit.__file__).parent
# Each part imports only from those before it.
ORDER = [
    *(
        "old_pickles",
        "messages",
        "internals",
        "report",
        "dashboard",
        "writers",
        "progress",
        "arrays",
        "counts",
        "options",
    ),
    *(
        "batches",
        "inputs",
        "states",
        "distributed",
        "pipeline",
        "metrics",
        "analysis",
        "evaluator",
        "evaluation_function",
        "lightning",
        "kfold",
        "summary",
    ),
    *("cli", "__main__", "__init__"),
]
NAMEDTUPLE_METHODS = {"_replace", "_asdict", "_fields"}


def module_name(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


TREES = {module_name(path): ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")}


def imports(tree):
    """Also those inside functions and under TYPE_CHECKING."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(tree):
    for name in imports(tree):
        top, _, rest = name.partition(".")
        if top == "lightning_evalkit":
            yield rest if rest in TREES else rest.rpartition(".")[0]


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name not in NAMEDTUPLE_METHODS


def test_imports_keep_their_order():
    for module, tree in TREES.items():
        for other in own_imports(tree):
            assert ORDER.index(other.split(".")[0]) <= ORDER.index(module.split(".")[0]), f"{module} imports {other}"


def test_no_two_files_import_each_other():
    sorter = TopologicalSorter({module: set(own_imports(tree)) for module, tree in TREES.items()})
    assert set(sorter.static_order()) == set(TREES)


def test_each_library_is_imported_in_its_place():
    for module, tree in TREES.items():
        for name in imports(tree):
            top = name.partition(".")[0]
            assert top not in ("torchmetrics", "sklearn"), module
            assert top not in ("lightning", "pytorch_lightning") or module.startswith("lightning"), module
            assert top != "matplotlib" or module.startswith(("report.plots", "report.report", "summary.result")), module
            assert not name.startswith("torch.distributed") or module == "distributed.ranks", module


def test_no_class_name_has_two_meanings():
    names = Counter(
        node.name.lstrip("_") for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)
    )
    assert not [name for name, count in names.items() if count > 1]


def private_names_of_others(tree):
    """The private names that a file uses and does not define."""
    nodes = list(ast.walk(tree))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    on_self = {node.attr for node in attributes if isinstance(node.value, ast.Name) and node.value.id == "self"}
    methods = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    used = {node.attr for node in attributes} | {part for name in imports(tree) for part in name.split(".")}
    for node in nodes:
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr", "setattr"):
            used.add(str(getattr(node.args[1], "value", "")))
    return set(filter(is_private, used)) - on_self - methods


def test_private_names_of_other_libraries_stay_in_internals():
    found = {module: names for module, tree in TREES.items() if (names := private_names_of_others(tree))}
    assert "_combined_loader" in found["internals.trainer"]
    assert not {module: names for module, names in found.items() if not module.startswith("internals")}


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        (
            "from lightning_evalkit import Evaluator, F1Score, compare, evaluate",
            ["lightning", "torchmetrics", "tensorboard", "pandas", "polars"],
        ),
        ("from lightning_evalkit import Report; import lightning_evalkit.cli", ["torch", "matplotlib"]),
    ],
)
def test_nothing_heavy_loads_unasked(code, absent):
    check = f"{code}\nimport sys\nassert not sys.modules.keys() & set({absent})"
    subprocess.run([sys.executable, "-c", check], check=True, timeout=120)
