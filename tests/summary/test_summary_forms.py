"""A summary as text, pandas, CSV, Markdown, LaTeX and HTML, and from the shell."""

import csv
import io
import re
import shutil
import subprocess
from xml.etree import ElementTree

import markdown
import pytest
from IPython.core.formatters import DisplayFormatter

from lightning_evalkit import compare
from lightning_evalkit.cli import main
from lightning_evalkit.summary import summarize
from tests.summary.reports import NAMES, k_fold, logits, report_of, seeds_of

SHOWN_NAMES = [name.replace("\n", "\\n") for name in NAMES]


@pytest.fixture(scope="module")
def awkward():
    """All models tie."""
    report = report_of(logits(0), {"<i>|a_b$": "accuracy"}, save_predictions=False)
    return summarize(dict.fromkeys(NAMES, report), baseline=NAMES[7])


def tables_in(markup):
    """The text of each cell, and the tags that occur."""
    root = ElementTree.fromstring(f"<div>{markup}</div>".replace("<br>", "<br/>"))
    tables = [[["".join(cell.itertext()) for cell in row] for row in table.iter("tr")] for table in root.iter("table")]
    return tables, {element.tag for element in root.iter()}


def test_the_printed_table():
    models = {"base": seeds_of([0, 1, 2]), "ours": report_of(logits(3, 2), intervals=0.95)}
    summary = summarize(models, baseline="base")
    heading, base, ours = str(summary).splitlines()[:3]
    assert re.fullmatch(r"base +3  0\.\d{3} ± 0\.\d{3} +0\.\d{3} ± 0\.\d{3}", base)
    assert re.fullmatch(r"ours +1(  0\.\d{3} \[0\.\d{3}, 0\.\d{3}\] \*){2}", ours)
    assert heading.index("log_loss") == base.rindex(" ±") - 5 == ours.rindex(" [") - 5
    assert "lower is better for log_loss" in str(summary) and "<0.001" in str(summary)
    assert str(summary).encode("cp1252")
    assert re.search(r" 0\.\d ± 0\.\d ", str(summarize(models, digits=1)))


def test_names_stay_text_in_the_terminal_pandas_and_csv(awkward):
    lines = str(awkward).splitlines()[1 : len(NAMES) + 1]
    assert [line[:-7].rstrip() for line in lines] == SHOWN_NAMES
    assert all(line.endswith(" *") for line in lines) and len(set(map(len, lines))) == 1
    assert awkward.to_pandas()["model"].tolist() == NAMES
    assert [row["model"] for row in csv.DictReader(io.StringIO(awkward.to_csv()))] == [*NAMES[:-1], "'=1+1"]


@pytest.mark.parametrize("form", ["markdown", "html"])
def test_names_stay_text_in_markup(awkward, form):
    markup = (
        markdown.markdown(awkward.to_markdown(), extensions=["tables"]) if form == "markdown" else awkward.to_html()
    )
    (values, differences), tags = tables_in(markup)
    assert values[0] == ["model", "<i>|a_b$ ↑"]
    assert [row[0] for row in values[1:]] == SHOWN_NAMES and len(differences) == len(NAMES)
    assert tags <= {"div", "style", "p", "small", "br", "span", "strong", "table", "thead", "tbody", "tr", "th", "td"}
    assert len(re.findall(r"<strong>0\.\d+</strong>", markup)) == len(NAMES)


def test_names_stay_text_in_latex(awkward):
    latex = awkward.to_latex()
    rows = latex.split("\\midrule\n")[1].splitlines()[: len(NAMES)]
    assert [row.split(" & ")[0].rstrip() for row in rows] == [
        *(r"a\_b", r"\_x\_", r"a\textbar{}b", r"R\&D \&amp;", r"50\% \#1", r"\$x\$"),
        r"\textless{}b\textgreater{}x\textless{}/b\textgreater{}",
        r"\textless{}script\textgreater{}alert(1)\textless{}/script\textgreater{}",
        *("{[}x](y)", "{*}s{*}", r"a\textbackslash{}", r"\textbackslash{}input\{x\}", r"two\textbackslash{}nlines"),
        r"\textasciigrave{}c\textasciigrave{} "
        r"\textasciitilde{}\textasciitilde{}d\textasciitilde{}\textasciitilde{} "
        r"\textasciicircum{}e\textasciicircum{}",
        *("a-{}-b", r"\texttt{\char34}q\texttt{\char34}", r"$\alpha$=0.5 é", "=1+1"),
    ]
    assert latex.count(r"\textbf") == len(NAMES)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(awkward, tmp_path):
    body = awkward.to_latex() + summarize({"a": seeds_of([0, 1]), "b": seeds_of([2], 2)}, baseline="a").to_latex()
    document = r"\documentclass{article}\usepackage{booktabs}\begin{document}" + body + r"\end{document}"
    (tmp_path / "table.tex").write_text(document, encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "table.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=120)
    assert result.returncode == 0, result.stdout


def test_a_notebook_shows_the_same_numbers_as_print():
    a, b = seeds_of([0, 1], metrics={"<b>": "accuracy", "f1": "f1"})
    for result in (compare(a, b), k_fold(logits(0))):
        shown, _ = DisplayFormatter().format(result)
        assert shown["text/plain"] == str(result)
        (table,), _ = tables_in(shown["text/html"].replace("−", "-"))
        assert [" ".join(row).split() for row in table] == [line.split() for line in str(result).splitlines()]
    summary = summarize({"a": a, "b": b})
    assert DisplayFormatter().format(summary)[0] == {"text/plain": str(summary), "text/html": summary.to_html()}


def test_a_comparison_as_pandas():
    comparison = compare(*seeds_of([0, 1]))
    change = comparison["log_loss"]
    row = comparison.to_pandas().set_index("metric").loc["log_loss"]
    assert row.tolist() == [change.a, change.b, change.difference, *change.interval, change.p_value, change.method]


def test_the_shell_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    models = {"lr=0.1": seeds_of([0, 1]), "my model": seeds_of([2, 3], 2)}
    for folder, reports in zip(("a[1]", "b"), models.values(), strict=True):
        for seed, report in enumerate(reports):
            report.save(f"{folder}/{seed}.json")
    command = ["summarize", "-m", "lr=0.1", "a[1]/0.json", "a[1]/1.json", "--model", "my model", "b/*.json"]
    summary = summarize(models, ["accuracy"], baseline="lr=0.1")
    forms = {
        "text": str(summary),
        "markdown": summary.to_markdown(),
        "latex": summary.to_latex(),
        "csv": summary.to_csv(),
    }
    for form, expected in forms.items():
        assert main([*command, "--baseline", "lr=0.1", "--metrics", "accuracy", "--format", form]) == 0
        assert capsys.readouterr().out.strip() == expected.strip()

    for paths, names in [(["b/*.json"], ["0", "1"]), (["a[1]/0.json", "b/0.json"], ["a[1]/0.json", "b/0.json"])]:
        assert main(["summarize", *paths]) == 0
        assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:3]] == names

    mistakes = {
        "needs reports": [],
        "takes a name and then": ["--model", "b/0.json", "b/1.json"],
        "No file matches ours=b/0.json": ["ours=b/0.json"],
        "Two models are called 'x'": ["-m", "x", "b/0.json", "-m", "x", "b/1.json"],
        "same report twice": ["-m", "x", "b/0.json", "b/*.json"],
    }
    for message, arguments in mistakes.items():
        assert main(["summarize", *arguments]) == 1
        assert message in capsys.readouterr().err
