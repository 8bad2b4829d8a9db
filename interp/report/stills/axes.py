"""Where a value stands along an axis, and where the axis is labelled."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from interp.report.stills.svg import numbers


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    """Both are logarithms on a log axis."""
    is_log: bool
    labelled: list[tuple[float, str]]
    start: float = 0.0
    end: float = 1.0
    """The pixels of `low` and `high`."""

    @classmethod
    def of(cls, layout: Any, values: np.ndarray, margin: float) -> "Axis":
        """From plotly's description of it, and all the values that are drawn, with a share of their range beyond."""
        is_log = layout.type == "log"
        values = _scaled(values, is_log)
        values = values[np.isfinite(values)]
        low, high = (values.min(), values.max()) if len(values) else (0.0, 1.0)
        beyond = margin * (high - low) if high > low else 0.5
        low, high = low - beyond, high + beyond
        if layout.range is not None:
            low, high = layout.range
        elif layout.autorange == "reversed":
            low, high = high, low
        if layout.visible is False or layout.showticklabels is False:
            return cls(low, high, is_log, [])
        if layout.tickvals is not None:
            places = numbers(layout.tickvals).tolist()
            texts = [f"{place:g}" for place in places] if layout.ticktext is None else layout.ticktext
            return cls(low, high, is_log, list(zip(places, texts, strict=True)))
        ticks = _round_values(min(low, high), max(low, high), is_log)
        return cls(low, high, is_log, [(tick, f"{tick:,.6g}") for tick in ticks])

    def __call__(self, values: Any) -> Any:
        shares = (_scaled(np.asarray(values, dtype=float), self.is_log) - self.low) / (self.high - self.low)
        return self.start + shares * (self.end - self.start)


def _scaled(values: np.ndarray, is_log: bool) -> np.ndarray:
    return np.log10(np.where(values > 0, values, np.nan)) if is_log else values


def _round_values(low: float, high: float, is_log: bool) -> list[float]:
    if is_log and high - low >= 2:
        return [10.0**power for power in range(math.ceil(low), math.floor(high) + 1, math.ceil((high - low) / 7))]
    if is_log:
        candidates = [step * 10.0**power for power in range(math.floor(low), math.ceil(high)) for step in (1, 2, 5)]
        inside = [value for value in candidates if 10**low <= value <= 10**high]
        return inside if len(inside) > 1 else _round_values(10**low, 10**high, False)
    unit = 10.0 ** math.floor(math.log10((high - low) / 7))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 7.01)
    return [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]
