"""SVG elements, and plotly's texts, numbers and colours as they need them."""

import base64
import html
import re
import unicodedata
from typing import Any

import numpy as np
import plotly.colors

FONT = 11
LINE = 13
INK = "#222"


def tag(name: str, content: str = "", /, **attributes: object) -> str:
    """An attribute that is None is left out, and an underscore in a name is a hyphen."""
    written = ""
    for key, value in attributes.items():
        if isinstance(value, float):
            value = round(float(value), 1 if abs(value) > 1 else 2)
        if value is not None:
            written += f' {key.replace("_", "-")}="{html.escape(str(value))}"'
    return f"<{name}{written}>{content}</{name}>" if content else f"<{name}{written}/>"


def lines_of(text: object) -> list[str]:
    """plotly's text is HTML. XML cannot hold control characters."""
    parts = str(text or "").split("<br>")
    plain = [html.unescape(re.sub(r"<[^>]*>", "", part)) for part in parts]
    return [re.sub(r"[\x00-\x1f\ufffe\uffff]", " ", line) for line in plain]


def label(text: object, x: float, y: float, anchor: str = "middle", turned: bool = False, **style: object) -> str:
    """Centred on `y`. One that is `turned` reads upwards."""
    lines = lines_of(text)
    first = y + 4 - LINE * (len(lines) - 1) / 2
    turn = f"rotate(-90 {x:.1f} {y:.1f})" if turned else None
    return "".join(
        tag("text", html.escape(line), x=x, y=first + LINE * row, text_anchor=anchor, transform=turn, **style)
        for row, line in enumerate(lines)
        if line
    )


def columns_of(text: str) -> int:
    """How many places it takes in a font of fixed width."""
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)


def width_of(text: object) -> float:
    """Roughly, in pixels."""
    return 6.6 * max(map(columns_of, lines_of(text)))


def numbers(values: Any) -> np.ndarray:
    """None becomes NaN. A figure that has been through JSON holds its arrays in base64."""
    if isinstance(values, dict):
        shape = [int(size) for size in str(values.get("shape", -1)).split(",")]
        values = np.frombuffer(base64.b64decode(values["bdata"]), values["dtype"]).reshape(shape)
    return np.array(() if values is None else values, dtype=float)


def each(value: Any, count: int) -> list[Any]:
    """plotly takes one value for all points, or one for each."""
    if isinstance(value, dict):
        value = numbers(value)
    return list(value) if isinstance(value, list | tuple | np.ndarray) else [value] * count


class ColourScale:
    def __init__(self, stops: Any, low: float, high: float) -> None:
        self.low = low
        self.high = high if high > low else low + 1
        self._stops = [stop for stop, _ in stops]
        self._channels = np.array([_channels(colour) for _, colour in stops]).T

    def pixels(self, values: np.ndarray) -> np.ndarray:
        """Red, green and blue along a new last axis. NaN is grey."""
        shares = (values - self.low) / (self.high - self.low)
        colours = np.stack([np.interp(shares, self._stops, channel) for channel in self._channels], -1)
        return np.nan_to_num(colours, nan=190).round().astype(np.uint8)

    def colours(self, values: np.ndarray) -> list[str]:
        return [f"#{red:02x}{green:02x}{blue:02x}" for red, green, blue in self.pixels(values).reshape(-1, 3).tolist()]


def _channels(colour: str) -> tuple[float, ...]:
    return tuple(plotly.colors.hex_to_rgb(colour) if colour.startswith("#") else plotly.colors.unlabel_rgb(colour))
