"""Mean activations, for `Mean`."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from interp.backends.backend import Backend
from interp.data.batch import Batch
from interp.edits.edit import Means
from interp.edits.operations import fitted
from interp.edits.positions import Indices, located, present
from interp.measure.recording import outcomes, zero_at_padding
from interp.models.sites import Site
from interp.models.tokens import at_positions, lengths


def measure_means(
    backend: Backend, reference: Batch, wanted: Mapping[Indices, Collection[Site]], analysed: Batch | None
) -> dict[Indices, Means]:
    """In one pass over the reference, the means for each choice of positions at its sites.

    At given positions, each has the mean over the examples that have it; a span has one, over all its tokens.
    For all tokens, each position has its own
    mean if all examples have one length, the analysed ones too; otherwise there is one mean over all tokens. The
    encoder's rows and the decoder's are judged apart.
    """
    batches = [reference] if analysed is None else [reference, analysed]
    aligned = {on_source: _one_length(batches, on_source) for on_source in (False, True)}
    start = reference.codec.special("bos")
    bos = start is not None and all(bool((batch.prompts[:, 0] == start).all()) for batch in batches)
    totals: dict[tuple[Indices, Site], Tensor] = {}
    counts: dict[tuple[Indices, Site], Tensor] = {}
    dtype = torch.float32
    for _, feed, outcome in outcomes(backend, reference, {site for sites in wanted.values() for site in sites}):
        for indices, sites in wanted.items():
            for site in sites:
                value, counted = outcome.activations[site], feed.mask(site.on_source)
                if bos and not site.on_source:
                    counted[:, 0] = False
                if indices is not None:
                    places, slot = located(feed, site.on_source, indices)
                    value, counted = at_positions(value, places), at_positions(counted, places) & (places >= 0)
                total, count = zero_at_padding(value, counted).sum(0, dtype=torch.float64), counted.sum(0)
                if indices is None:
                    own = len(total) * aligned[site.on_source]
                    total, count = (torch.cat([x[:own], x.sum(0, keepdim=True)]) for x in (total, count))
                else:
                    total, count = (
                        x.new_zeros(len(indices), *x.shape[1:]).index_add(0, slot, x) for x in (total, count)
                    )
                key, dtype = (indices, site), value.dtype
                totals[key], counts[key] = _added(totals.get(key), total), counts.get(key, 0) + count

    def mean(indices: Indices, site: Site) -> Tensor:
        total, count = totals[indices, site], counts[indices, site].clamp(min=1)
        return (total / count.view(-1, *[1] * (total.ndim - 1))).to(dtype)

    def fewest(indices: Indices, sites: Collection[Site]) -> int:
        if indices is None:
            return len(reference)
        whole, sides = reference.feed(backend.config), {site.on_source for site in sites}
        found = torch.cat([present(whole, [side], indices).sum(0) for side in sides]).tolist()
        return min(filter(None, found), default=len(reference))

    return {
        indices: Means(
            {site: mean(indices, site) for site in sites}, bos, _kind(indices, sites, aligned), fewest(indices, sites)
        )
        for indices, sites in wanted.items()
    }


def _added(so_far: Tensor | None, more: Tensor) -> Tensor:
    if so_far is None:
        return more
    features = max(so_far.shape[-1], more.shape[-1])
    return fitted(so_far, features) + fitted(more, features)


def _one_length(batches: list[Batch], on_source: bool) -> bool:
    sizes = [lengths(b.inputs) if on_source else lengths(b.prompts) + lengths(b.answers) for b in batches]
    return len(torch.cat(sizes).unique()) == 1


def _kind(indices: Indices, sites: Collection[Site], aligned: Mapping[bool, bool]) -> str:
    if indices is not None:
        return "at each chosen position"
    kinds = {site.on_source: "by position" if aligned[site.on_source] else "over all tokens" for site in sites}
    if len({*kinds.values()}) > 1:
        return f"{kinds[True]} in the encoder, {kinds[False]} in the decoder"
    return kinds.popitem()[1]
