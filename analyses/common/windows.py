"""A sliding window of layers. Neighbouring layers often share a job, so that editing one alone shows little."""

from interp.models.config import Config
from interp.models.sites import Site, sites


def around(config: Config, centre: Site, size: int) -> list[Site]:
    """The same site in `size` layers, cut off at the ends of its stack. An even window has one more layer below."""
    first = centre.layer - size // 2
    return [s for s in sites(config, centre.kind) if s.stack == centre.stack and first <= s.layer < first + size]


def layers_label(window: list[Site]) -> str:
    """Spelt with "to", since a spreadsheet would read 7-9 as a date."""
    return f"{window[0].layer} to {window[-1].layer}" if len(window) > 1 else str(window[0].layer)
