"""The scripts and the style sheet of the view."""

from importlib.resources import files


def assets() -> dict[str, str]:
    """File name -> text."""
    folder = files("lightning_evalkit.dashboard") / "static"
    found = (file for file in folder.iterdir() if file.name.endswith((".js", ".css")))
    return dict(sorted((file.name, file.read_text("utf-8")) for file in found))
