"""`help()` is enough to use each public name, and the examples in docstrings run."""

import doctest
import importlib
import inspect
import warnings
from pathlib import Path

import pytest

import lightning_evalkit

PACKAGE = Path(lightning_evalkit.__file__).parent
WITH_EXAMPLES = sorted(
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in PACKAGE.rglob("*.py")
    if ">>>" in path.read_text(encoding="utf-8")
)


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert not doctest.testmod(importlib.import_module(name), optionflags=doctest.ELLIPSIS).failed


@pytest.mark.parametrize("name", lightning_evalkit.__all__)
def test_each_public_name_explains_its_arguments_and_has_an_example(name):
    public = getattr(lightning_evalkit, name)
    assert ">>>" in public.__doc__
    if name == "EvalWarning":
        return
    texts = inspect.getdoc(public)
    if inspect.isclass(public):
        texts += "".join(inspect.getdoc(base.__init__) or "" for base in public.__mro__)
        texts += "".join(base.__doc__ or "" for base in public.__mro__[1:2])
    assert not [argument for argument in inspect.signature(public).parameters if f"{argument}:" not in texts]
