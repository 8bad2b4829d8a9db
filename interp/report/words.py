"""Numbers, lists and tokens as a reader should see them."""

import math
from collections.abc import Callable, Iterable

_VISIBLE = {ord(" "): "\u2423", ord("\n"): "\u21b5", ord("\t"): "\u21e5", ord("\xa0"): "\u237d"}
_VISIBLE = {code: chr(0x2400 + code) for code in range(32)} | _VISIBLE
_LONGEST_QUOTE = 160


def visible(token: str) -> str:
    """With whitespace drawn, so that " the" and "the" look different."""
    return token.translate(_VISIBLE)


def quoted(text: str) -> str:
    """For a sentence: without the spaces around it, with other whitespace drawn, and cut in the middle if long."""
    words = " ".join(map(visible, text.split(" "))).strip() or visible(text)
    if len(words) > _LONGEST_QUOTE:
        words = f"{words[: _LONGEST_QUOTE - 40]} \u2026 {words[-35:]}"
    return f"\u201c{words}\u201d"


def example_name(row_number: int, text: str) -> str:
    text = " ".join(map(visible, text.split(" ")))
    if len(text) > 90:
        text = f"{text[:40]} \u2026 {text[-45:]}"
    return f"{row_number}: {text}"


def number(value: float, digits: int = 4) -> str:
    """Short, but never rounded to 1 from beside it: an accuracy of 0.99999 is not perfect."""
    if math.isnan(value):
        return ""
    if abs(value) >= 10**digits:
        return f"{value:,.0f}"
    is_one = abs(abs(value) - 1) <= 1e-9
    while True:
        text = f"{value + 0.0:.{digits}g}"  # adding 0.0 turns -0.0 into 0.0
        if is_one or abs(float(text)) != 1:
            return text
        digits += 1


def percent(share: float) -> str:
    """Never rounded to 0% or 100% from beside them."""
    decimals = 1
    while 1e-9 < abs(share) < 1 - 1e-9 and abs(round(100 * share, decimals)) in (0, 100):
        decimals += 1
    return f"{share + 0.0:.{decimals}%}"


def listed(items: Iterable[object]) -> str:
    """`a, b and c`."""
    *rest, last = [str(item) for item in items] or ["none"]
    return f"{', '.join(rest)} and {last}" if rest else last


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def with_interval(value: float, low: float, high: float, form: Callable[[float], str] = lambda x: number(x, 3)) -> str:
    if math.isnan(low):
        return form(value)
    return f"{form(value)} (95% interval {form(low)} to {form(high)})"
