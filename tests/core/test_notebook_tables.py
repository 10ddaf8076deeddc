"""What a notebook shows for a report, and for the reports of several loaders."""

from xml.etree import ElementTree

from IPython.core.formatters import DisplayFormatter

from lightning_evalkit import Evaluator
from lightning_evalkit.report import Conditions


def test_a_notebook_shows_the_words_that_print_does():
    evaluator = Evaluator(["accuracy", "recall"], class_names=["<script>a</script>", "$b$&"], intervals=0.95)
    evaluator.update([0.1, 0.4, 0.35, 0.2], [0, 0, 1, 1], ids=["<i>", "b", "<c", "d"], groups={"<u>": list("xxxx")})
    report = evaluator.compute()
    assert report.findings
    for result in (report, Conditions({"<b>": report, "noisy": report})):
        shown, _ = DisplayFormatter().format(result)
        assert shown["text/plain"] == str(result)
        root = ElementTree.fromstring(shown["text/html"].replace("<br>", " "))
        texts = ["".join(element.itertext()) for element in root.iter() if element.tag in ("p", "li", "th", "td")]
        assert " ".join(texts).split() == str(result).replace("\n- ", "\n").split()
    assert DisplayFormatter().format(Conditions())[0] == {"text/plain": "no reports"}
