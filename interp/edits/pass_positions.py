"""Where positions fall in one forward pass. Many edits ask the same, so each answer is worked out once."""

from dataclasses import dataclass, field

from jaxtyping import Int
from torch import Tensor

from interp.edits.lineup import Lineup, Slots
from interp.edits.positions import Indices, slots
from interp.edits.writes import Numbers
from interp.models.config import Config
from interp.models.feed import Feed
from interp.models.sites import Site


@dataclass(frozen=True, eq=False)
class PassPositions:
    config: Config
    feed: Feed
    _slots: dict[tuple[bool, Indices], Tensor] = field(default_factory=dict)
    _lined_up: dict[Lineup, Slots] = field(default_factory=dict)

    def slots(self, on_source: bool, indices: Indices) -> Int[Tensor, "row position"]:
        """For each token, which of the positions names it, or -1."""
        if (on_source, indices) not in self._slots:
            self._slots[on_source, indices] = slots(self.feed, on_source, indices)
        return self._slots[on_source, indices]

    def lined_up(self, lineup: Lineup) -> Slots:
        """Where each token stands in a table of means."""
        if lineup not in self._lined_up:
            self._lined_up[lineup] = lineup.slots(self.feed)
        return self._lined_up[lineup]

    def hides_later_keys(self, site: Site) -> bool:
        return self.config.causal and not site.keys_on_source

    def masked(self, site: Site, values: Tensor, row: Numbers, position: Numbers) -> Tensor:
        """No edit of a pattern may show a query padding or the future."""
        if site.kind != "pattern":
            return values
        keys = self.slots(site.keys_on_source, None)[row]
        visible = keys >= 0
        if self.hides_later_keys(site):
            visible &= keys <= position[:, None]
        return values * visible
