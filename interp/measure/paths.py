"""Path patching: an edit that reaches some inputs of heads, or the logits, through no other head."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from interp.backends.replayable import Replayable, RunOutput
from interp.edits.writes import Write
from interp.models.feed import Feed
from interp.models.sites import Component, Site, by_site

_AT_ONCE = 12
"""Each path in hand holds a copy of its receivers' inputs."""


def along_paths(
    run: Replayable, feed: Feed, edits: Sequence[Sequence[Write]], to: Sequence[Component]
) -> Iterator[tuple[int, RunOutput]]:
    """First with all other heads held still, to see what arrives; then with only that changed."""
    receivers = by_site(to)
    for start in range(0, len(edits), _AT_ONCE):
        sent = edits[start : start + _AT_ONCE]
        arrivals: dict[int, list[Write]] = {}
        for number, outcome in run.replay(sent, True, receivers):
            if receivers:
                arrivals[start + number] = [
                    _arrival(feed, sent[number], site, heads, outcome.activations[site])
                    for site, heads in receivers.items()
                ]
            else:
                yield start + number, outcome
        for number, outcome in run.replay(list(arrivals.values()), False, ()):
            yield list(arrivals)[number], outcome


def _arrival(feed: Feed, sent: Sequence[Write], site: Site, heads: list[int] | None, values: Tensor) -> Write:
    where = feed.mask(site.on_source)
    alike = [write.changes for write in sent if write.site.on_source == site.on_source]
    # With attention held still, a change stays at its position, unless it crosses from the encoder.
    changes = torch.stack(alike).any(0) if len(alike) == len(sent) else where
    return Write.of_values(
        site, heads, values, where, changes, tuple(prefix_ids for write in sent for prefix_ids in write.prefix_ids)
    )
