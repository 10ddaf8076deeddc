"""The example notebook runs, and shows each figure once."""

from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[2] / "examples" / "predictions_to_paper.ipynb"


def shown(notebook):
    """For each code cell, the richest form of each thing that it displays."""
    forms = ("image/png", "text/html", "text/plain")
    return [
        [next(form for form in forms if form in output.data) for output in cell.outputs if "data" in output]
        for cell in notebook.cells
        if cell.cell_type == "code"
    ]


def test_the_notebook_runs_and_shows_what_is_stored(tmp_path):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    stored = shown(notebook)
    assert stored == [["text/html"]] * 4 + [[]] + [["image/png"]] * 3
    with_pyplot = [
        "import matplotlib.pyplot as plt\nreport.plot('slices', ax=plt.subplots()[1]);",
        "report.plot('slices')",
        "report.plot('slices').show()",
    ]
    notebook.cells += map(nbformat.v4.new_code_cell, with_pyplot)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert shown(notebook) == stored + [["image/png"]] * 3
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", []))
    assert r"\begin{tabular}" in printed and "EvalWarning" not in printed
