"""Mean activations, for `Mean`."""

from collections.abc import Collection, Mapping

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.backends.backend import Backend
from interp.data.batch import Batch
from interp.edits.edit import Means
from interp.edits.lineup import Lineup
from interp.edits.positions import Indices, Position, from_start, located, present
from interp.measure.recording import chunks_for, outcome_of, zero_at_padding
from interp.measure.workers import spread
from interp.models.feed import Feed
from interp.models.sites import Site
from interp.models.tokens import at_positions

Values = Float[Tensor, "row position *feature"]
Sums = tuple[Float[Tensor, "slot *feature"], Float[Tensor, " slot"]]
"""For each slot, the sum of the activations that count in its mean, and their number."""


def measure_means(
    backend: Backend, reference: Batch, wanted: Mapping[Indices, Collection[Site]], analysed: Batch | None
) -> dict[Indices, Means]:
    """In one pass over the reference, the means for each choice of positions at its sites.

    At given positions, each has the mean over the examples that have it; a span has one, over all its tokens. For all
    tokens, the rows are lined up, and each row has the same share in every mean.
    """
    start = reference.codec.special("bos")
    batches = [reference] if analysed is None else [reference, analysed]
    bos = start is not None and all(bool((batch.prompts[:, 0] == start).all()) for batch in batches)
    whole = reference.feed(backend.config)
    lineups = _lineups(backend, whole, analysed, wanted)

    record = {site for sites in wanted.values() for site in sites}

    def sums_of(backend: Backend, rows: Tensor) -> tuple[dict[tuple[Indices, Site], Sums], torch.dtype]:
        feed, outcome = outcome_of(reference, record, (), False, backend, rows)
        sums: dict[tuple[Indices, Site], Sums] = {}
        dtype = torch.float32
        for indices, sites in wanted.items():
            for site in sites:
                values = outcome.activations[site]
                dtype = values.dtype
                if site.kind == "pattern":
                    values = _with_keys_in_slots(values, feed, lineups[site.keys_on_source])
                if indices is None:
                    sums[indices, site] = _sums_by_slot(values, feed, lineups[site.on_source], whole)
                else:
                    sums[indices, site] = _sums_at_positions(values, feed, site, indices, bos)
        return sums, dtype

    totals: dict[tuple[Indices, Site], Tensor] = {}
    counts: dict[tuple[Indices, Site], Tensor] = {}
    dtype = torch.float32
    for _, (sums, of_activations) in spread(backend, chunks_for(backend, reference, record), sums_of):
        dtype = of_activations
        for key, (total, count) in sums.items():
            totals[key] = totals.get(key, 0) + total
            counts[key] = counts.get(key, 0) + count

    found = {}
    for indices, sites in wanted.items():
        tables = {site: _divided(totals[indices, site], counts[indices, site]).to(dtype) for site in sites}
        kind = "by position" if indices is None else "at each chosen position"
        found[indices] = Means(tables, lineups, bos, kind, _fewest_examples(whole, indices, sites), indices)
    return found


def _lineups(
    backend: Backend, reference: Feed, analysed: Batch | None, wanted: Mapping[Indices, Collection[Site]]
) -> dict[bool, Lineup]:
    """A query that is counted from the start has its keys counted so too, and they need slots."""
    least_opening = 1
    for indices, sites in wanted.items():
        if any(site.kind == "pattern" for site in sites):
            least_opening = max([least_opening, *(index + 1 for index in from_start(indices))])
    other = None if analysed is None else analysed.feed(backend.config)
    sides = {site.on_source for sites in wanted.values() for site in sites}
    sides |= {site.keys_on_source for sites in wanted.values() for site in sites if site.kind == "pattern"}
    return {side: Lineup.of(reference, other, side, least_opening, backend.device) for side in sorted(sides)}


def _with_keys_in_slots(pattern: Float[Tensor, "row query head key"], feed: Feed, lineup: Lineup) -> Values:
    slots = lineup.slots(feed)
    moved = pattern.new_zeros(*pattern.shape[:-1], lineup.spare + 1)
    for slot in (slots.start, slots.end):
        moved.scatter_add_(3, slot[:, None, None].expand_as(pattern), pattern)
    moved[..., lineup.spare] = 0
    return moved


def _sums_by_slot(values: Values, feed: Feed, lineup: Lineup, reference: Feed) -> Sums:
    """A row that has no token in a slot puts its own average there. So no mean rests on the few longest rows."""
    slots = lineup.slots(feed)
    flat = values.flatten(2).double()
    total = flat.new_zeros(lineup.spare + 1, flat.shape[2])
    lacks = flat.new_ones(len(flat), lineup.spare + 1)
    for slot in (slots.start, slots.end):
        total.index_add_(0, slot.flatten(), flat.flatten(0, 1))
        lacks.scatter_(1, slot, 0)
    total[lineup.spare] = 0
    lacks[:, lineup.spare] = 1

    typical = _typical_tokens(feed, lineup.on_source, reference)
    averages = _divided(zero_at_padding(flat, typical).sum(1), typical.sum(1))
    total += lacks.T @ averages
    without_average = ~typical.any(1, keepdim=True)
    count = (1 - lacks * without_average).sum(0)
    return total.view(-1, *values.shape[2:]), count


def _typical_tokens(feed: Feed, on_source: bool, reference: Feed) -> Bool[Tensor, "row position"]:
    """Those in a row's average. The first token is left out, since its activations can dwarf all others.

    It counts where it is all there is: in a decoder that writes one token for a source, or in the whole reference.
    """
    typical = feed.mask(on_source)
    typical[:, 0] = False
    answers_a_source = feed.source is not None and not on_source
    if answers_a_source or reference.side(on_source).shape[1] == 1:
        typical[:, 0] = ~typical.any(1)
    return typical


def _sums_at_positions(values: Values, feed: Feed, site: Site, indices: tuple[Position, ...], bos: bool) -> Sums:
    counted = feed.mask(site.on_source)
    if bos and not site.on_source:
        counted[:, 0] = False
    places, slot = located(feed, site.on_source, indices)
    counted = at_positions(counted, places) & (places >= 0)
    by_column = zero_at_padding(at_positions(values, places), counted).sum(0, dtype=torch.float64)
    total = by_column.new_zeros(len(indices), *by_column.shape[1:]).index_add(0, slot, by_column)
    count = slot.new_zeros(len(indices)).index_add(0, slot, counted.sum(0))
    return total, count


def _divided(total: Tensor, count: Tensor) -> Tensor:
    return total / count.clamp(min=1).view(-1, *[1] * (total.ndim - 1))


def _fewest_examples(reference: Feed, indices: Indices, sites: Collection[Site]) -> int:
    examples = len(reference.tokens)
    if indices is None:
        return examples
    sides = {site.on_source for site in sites}
    found = torch.cat([present(reference, [side], indices).sum(0) for side in sides]).tolist()
    return min(filter(None, found), default=examples)
