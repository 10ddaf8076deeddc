"""The scripts and style sheets of the view."""

from importlib.resources import files


def static_files() -> dict[str, str]:
    """The text of each file in `static/`, by file name, in alphabetical order."""
    folder = files("lightning_evalkit.report.view") / "static"
    texts = {file.name: file.read_text("utf-8") for file in folder.iterdir() if file.name.endswith((".js", ".css"))}
    return dict(sorted(texts.items()))
