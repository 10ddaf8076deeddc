"""The figure that `plot` makes. pyplot does not know it, so it needs no display and is freed like any object."""

import io
from typing import Any

import matplotlib
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

# matplotlib's default is Type 3, which many publishers refuse.
_TRUETYPE: dict[Any, Any] = {"pdf.fonttype": 42, "ps.fonttype": 42}
_CSS_PIXELS_PER_INCH = 120


class PaperFigure(Figure):
    """A matplotlib `Figure` that embeds its fonts as TrueType, and shows itself in a notebook without pyplot."""

    def savefig(self, fname: Any, **kwargs: Any) -> None:
        """As `Figure.savefig`, with TrueType fonts in a PDF or EPS file."""
        # PdfPages writes its fonts when it closes, and they must be of the type that its pages were drawn with.
        settings = {} if isinstance(fname, PdfPages) else _TRUETYPE
        with matplotlib.rc_context(settings):
            super().savefig(fname, **kwargs)

    def show(self, warn: bool = True) -> None:
        """Hand the figure to pyplot, and show it as `plt.show()` does: in a window, or in the notebook."""
        from matplotlib import pyplot

        manager = self.canvas.manager
        if manager is None or not pyplot.fignum_exists(manager.num):
            this_figure: Any = lambda **options: self  # noqa: E731
            pyplot.figure(FigureClass=this_figure)
        pyplot.show()

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        picture = io.BytesIO()
        self.savefig(picture, format="png", dpi=2 * _CSS_PIXELS_PER_INCH)
        return picture.getvalue(), {"width": round(self.get_figwidth() * _CSS_PIXELS_PER_INCH)}
