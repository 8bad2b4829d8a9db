"""The plotly figure that a user gets: it saves with no network, and leaves a picture of itself in a notebook."""

import os
from pathlib import Path
from typing import IO, Any

import plotly.graph_objects as go
import plotly.io

from interp.errors import InputError, require_choice
from interp.report.markup import TEMPLATES
from interp.report.stills.picture import can_draw, still_address

_FORMATS = ("pdf", "svg", "png", "jpg", "jpeg", "webp")
_WIDTH = 700
_HEIGHT = 500
_PIXELS_AN_INCH = 96
_FEWEST_PIXELS = 30
_NO_BROWSER = (
    "saving a figure as a picture needs Chrome, Chromium or Edge, and none was found. Install one, or run "
    "`plotly_get_chrome` to download it, or name yours in the variable BROWSER_PATH. The SVG and PNG buttons of a "
    "saved report work without"
)


class PlotlyFigure(go.Figure):
    """A plotly figure, as `figures` gives them. `PlotlyFigure(figure)` makes one of any other.

    `write_image` and `to_image` take plotly's arguments, and load nothing from the network. In a notebook, it also
    leaves a static picture for GitHub and nbconvert, if it has only lines, points, bars or a heat map.
    """

    def to_image(
        self,
        format: str | None = None,
        width: int | None = None,
        height: int | None = None,
        scale: float | None = None,
        validate: bool = True,
    ) -> bytes:
        """plotly's own has the browser fetch MathJax, which would also read tokens between dollars as formulas."""
        import kaleido
        from kaleido.errors import ChromeNotFoundError

        format = (format or "png").lower()
        require_choice("format of a picture", format, _FORMATS)
        options: Any = {"format": format, **self._sizing(width, height, scale or 1)}
        mathjax = plotly.io.defaults.mathjax or False
        try:
            return kaleido.calc_fig_sync(self.to_dict(), options, kopts={"mathjax": mathjax})
        except ChromeNotFoundError:
            raise InputError(_NO_BROWSER) from None

    def _sizing(self, width: float | None, height: float | None, scale: float) -> dict[str, float]:
        """A figure that has its own width is laid out around its text. So it is drawn at that size, and shrunk."""
        for name, pixels in (("width", width), ("height", height)):
            if pixels is not None and pixels < _FEWEST_PIXELS:
                raise InputError(
                    f"`{name}` is in pixels, {_PIXELS_AN_INCH} to an inch; for {pixels:g} inches, give "
                    f"{pixels * _PIXELS_AN_INCH:.0f}"
                )
        own_width = self.layout.width or _WIDTH
        own_height = self.layout.height or _HEIGHT
        width = width or own_width
        if not self.layout.width:
            return {"width": width, "height": height or own_height, "scale": scale}
        height = height or own_height * min(1, width / own_width)
        shrinking = max(1, own_width / width, own_height / height)
        return {"width": round(width * shrinking), "height": round(height * shrinking), "scale": scale / shrinking}

    def write_image(self, file: str | os.PathLike[str] | IO[bytes], format: str | None = None, **size: Any) -> None:
        if not isinstance(file, str | os.PathLike):
            file.write(self.to_image(format, **size))
            return
        path = Path(file).expanduser()
        picture = self.to_image(format or path.suffix.removeprefix("."), **size)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(picture)

    def _ipython_display_(self) -> None:
        from IPython.display import display

        shown = self._repr_mimebundle_()
        if can_draw(self) and not any(kind.startswith(("text/html", "image/")) for kind in shown):
            shown["text/html"] = still_html(self, self.layout.title.text or "A figure")
        display(shown or {"text/plain": repr(self)}, raw=True)


def still_html(figure: go.Figure, description: str) -> str:
    parts: Any = TEMPLATES.get_template("parts.html").module
    return str(parts.still(still_address(figure), description))
