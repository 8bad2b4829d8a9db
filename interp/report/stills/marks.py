"""Each kind of trace: the values that it covers, and its marks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import plotly.colors
from plotly.utils import image_array_to_data_uri

from interp.report.stills.axes import Axis
from interp.report.stills.svg import INK, ColourScale, each, label, numbers, tag

DASHES = {"dash": "7 5", "dot": "2 3", "dashdot": "7 3 2 3"}
_MOST_RECTANGLES = 400
"""A heat map of more cells is an image, which is smaller."""
_SHIFTS = {"top": -11, "middle": 0, "bottom": 11}
_ANCHORS = {"left": "end", "center": "middle", "right": "start"}


@dataclass(frozen=True, eq=False)
class Marks:
    trace: Any
    layout: Any

    @property
    def colour(self) -> str:
        """In the legend."""
        given = [self.trace.marker.color, getattr(getattr(self.trace, "line", None), "color", None)]
        number = next(place for place, trace in enumerate(self.layout.figure.data) if trace is self.trace)
        return next((colour for colour in given if isinstance(colour, str)), plotly.colors.qualitative.D3[number % 10])

    def key(self) -> tuple[ColourScale, str] | None:
        """The scale and its title, if values are shown by colour."""
        marker = self.trace.marker
        if not marker.showscale:
            return None
        return ColourScale(marker.colorscale, marker.cmin, marker.cmax), marker.colorbar.title.text

    def sample(self, x: float, y: float) -> str:
        """For the legend."""
        return box(x - 5, x + 5, y - 5, y + 5, fill=self.colour)

    def covered(self) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError

    def draw(self, x: Axis, y: Axis) -> str:
        raise NotImplementedError

    def _fills(self, count: int) -> list[str]:
        given = self.trace.marker.color
        if key := self.key():
            return key[0].colours(numbers(given))
        return each(self.colour if given is None else given, count)


class Points(Marks):
    """Lines, markers, texts and bands."""

    def sample(self, x: float, y: float) -> str:
        if "lines" not in (self.trace.mode or "lines"):
            return self._markers(np.array([x]), np.array([y]), [0])[0]
        style = {"stroke": self.colour, "stroke_width": 3, "stroke_dasharray": DASHES.get(self.trace.line.dash)}
        return tag("line", x1=x - 11, y1=y, x2=x + 11, y2=y, **style)

    def covered(self) -> tuple[np.ndarray, np.ndarray]:
        return numbers(self.trace.x), numbers(self.trace.y)

    def draw(self, x: Axis, y: Axis) -> str:
        trace = self.trace
        across, up = self.covered()
        across, up = x(across), y(up)
        mode = trace.mode or "lines+markers"
        parts = []
        if trace.fill == "toself":
            parts.append(tag("path", d=_path(across, up), fill=trace.fillcolor or self.colour))
        if "lines" in mode:
            style = {"stroke_width": trace.line.width or 2, "stroke_dasharray": DASHES.get(trace.line.dash)}
            parts.append(tag("path", d=_path(across, up), fill="none", stroke=trace.line.color or self.colour, **style))
        drawn = np.flatnonzero(np.isfinite(across + up)).tolist()
        if "markers" in mode:
            parts += self._markers(across, up, drawn)
        if "text" in mode:
            parts += self._texts(across, up, drawn)
        return tag("g", "".join(parts), opacity=trace.opacity)

    def _markers(self, across: np.ndarray, up: np.ndarray, drawn: Sequence[int]) -> list[str]:
        marker = self.trace.marker
        sizes = each(6 if marker.size is None else marker.size, len(up))
        symbols = each(marker.symbol, len(up))
        outlines = each(marker.line.color, len(up))
        fills = self._fills(len(up))
        parts = []
        for point in drawn:
            size = float(sizes[point])
            corner = {"x": across[point] - size / 2, "y": up[point] - size / 2}
            rounding = None if symbols[point] == "square" else size / 2
            style = {"fill": fills[point], "stroke": outlines[point]}
            parts.append(tag("rect", **corner, width=size, height=size, rx=rounding, **style))
        return parts

    def _texts(self, across: np.ndarray, up: np.ndarray, drawn: Sequence[int]) -> list[str]:
        font = self.trace.textfont
        texts = each(self.trace.text, len(up))
        inks = each(font.color, len(up))
        sides = each(self.trace.textposition or "middle center", len(up))
        parts = []
        for point in drawn:
            level, side = sides[point].split()
            style = {"fill": inks[point], "font_family": font.family, "font_size": font.size}
            parts.append(label(texts[point], across[point], up[point] + _SHIFTS[level], _ANCHORS[side], **style))
        return parts


class Bars(Marks):
    def covered(self) -> tuple[np.ndarray, np.ndarray]:
        left, right, bottom, top = self._edges()
        return np.r_[left, right], np.r_[bottom, top, *self._interval()]

    def draw(self, x: Axis, y: Axis) -> str:
        left, right, bottom, top = self._edges()
        middles = x((left + right) / 2)
        boxes = zip(x(left), x(right), y(bottom), y(top), self._fills(len(left)), strict=True)
        parts = [box(*corners, fill=fill) for *corners, fill in boxes if np.isfinite(corners).all()]
        if interval := self._interval():
            ends = zip(middles, *map(y, interval), strict=True)
            strokes = "".join(f"M{at:.1f} {low:.1f}V{high:.1f}" for at, low, high in ends if np.isfinite(low + high))
            parts.append(tag("path", d=strokes, stroke=INK))
        return "".join(parts)

    def _edges(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Left, right, bottom and top."""
        trace = self.trace
        is_level = trace.orientation == "h"
        places, lengths = map(numbers, (trace.y, trace.x) if is_level else (trace.x, trace.y))
        base = np.zeros(len(lengths)) if trace.base is None else numbers(trace.base)
        grouped = [other for other in self.layout.figure.data if other.type == "bar"]
        if self.layout.barmode == "overlay":
            grouped = [trace]
        width = trace.width or 0.8 / len(grouped)
        rank = next(place for place, other in enumerate(grouped) if other is trace)
        first = places + width * (rank - len(grouped) / 2)
        if is_level:
            return base, base + lengths, first, first + width
        return first, first + width, base, base + lengths

    def _interval(self) -> list[np.ndarray]:
        errors = self.trace.error_y
        if errors.array is None:
            return []
        heights = numbers(self.trace.y)
        below = errors.array if errors.arrayminus is None else errors.arrayminus
        return [heights - numbers(below), heights + numbers(errors.array)]


class Cells(Marks):
    """A heat map whose rows and columns are evenly spaced."""

    def key(self) -> tuple[ColourScale, str]:
        values = numbers(self.trace.z)
        owner = self.layout.coloraxis if self.trace.coloraxis else self.trace
        low, high = (owner.cmin, owner.cmax) if self.trace.coloraxis else (owner.zmin, owner.zmax)
        stops = owner.colorscale or plotly.colors.get_colorscale("Plasma")
        if owner.reversescale:
            stops = [(1 - stop, colour) for stop, colour in reversed(stops)]
        scale = ColourScale(
            stops, np.nanmin(values) if low is None else low, np.nanmax(values) if high is None else high
        )
        return scale, owner.colorbar.title.text

    def covered(self) -> tuple[np.ndarray, np.ndarray]:
        rows, columns = numbers(self.trace.z).shape
        return _borders(self.trace.x, columns), _borders(self.trace.y, rows)

    def draw(self, x: Axis, y: Axis) -> str:
        values = numbers(self.trace.z)
        scale = self.key()[0]
        across, up = self.covered()
        across, up = x(across), y(up)
        is_even = np.ptp(np.diff(across)) < 0.01 and np.ptp(np.diff(up)) < 0.01
        if values.size > _MOST_RECTANGLES and is_even and self.trace.text is None:
            return _image(scale.pixels(values), across, up)
        parts = []
        for (row, column), fill in zip(np.ndindex(values.shape), scale.colours(values), strict=True):
            parts.append(box(across[column], across[column + 1], up[row], up[row + 1], fill=fill))
            ink = "#fff" if int(fill[3:5], 16) < 130 else None
            middle = across[column : column + 2].mean(), up[row : row + 2].mean()
            parts.append(label(self._written(row, column, values.item(row, column)), *middle, fill=ink))
        return tag("g", "".join(parts), shape_rendering="crispEdges")

    def _written(self, row: int, column: int, value: float) -> str:
        if not self.trace.texttemplate:
            return ""
        return f"{value:.2f}" if self.trace.text is None else self.trace.text[row][column]


KINDS: dict[str, type[Marks]] = {"scatter": Points, "scattergl": Points, "bar": Bars, "heatmap": Cells}


def box(x0: float, x1: float, y0: float, y1: float, **style: Any) -> str:
    return tag("rect", x=min(x0, x1), y=min(y0, y1), width=abs(x1 - x0), height=abs(y1 - y0), **style)


def _path(across: np.ndarray, up: np.ndarray) -> str:
    """A point that is missing breaks the line."""
    steps = []
    pen = "M"
    for x, y in zip(across.tolist(), up.tolist(), strict=True):
        if np.isfinite(x + y):
            steps.append(f"{pen}{x:.1f} {y:.1f}")
        pen = "L" if np.isfinite(x + y) else "M"
    return "".join(steps)


def _borders(middles: Any, count: int) -> np.ndarray:
    middles = np.arange(count, dtype=float) if middles is None else numbers(middles)
    if count == 1:
        return middles[0] + np.array([-0.5, 0.5])
    between = (middles[1:] + middles[:-1]) / 2
    return np.r_[2 * middles[0] - between[0], between, 2 * middles[-1] - between[-1]]


def _image(pixels: np.ndarray, across: np.ndarray, up: np.ndarray) -> str:
    if up[0] > up[-1]:
        pixels = pixels[::-1]
    if across[0] > across[-1]:
        pixels = pixels[:, ::-1]
    address = image_array_to_data_uri(np.ascontiguousarray(pixels), backend="pypng", compression=6)
    frame = {"x": across.min(), "y": up.min(), "width": np.ptp(across), "height": np.ptp(up)}
    return tag("image", **frame, href=address, preserveAspectRatio="none", style="image-rendering:pixelated")
