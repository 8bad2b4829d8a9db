"""Average activations, for mean ablation."""

from collections.abc import Collection

import torch
from torch import Tensor

from interp.data import Batch, lengths
from interp.edits import Means
from interp.executor import Executor
from interp.sites import Site


def measure_means(
    executor: Executor, reference: Batch, sites: Collection[Site], analysed: Batch | None = None
) -> Means:
    """Per position where all rows, the analysed ones too, have one length; else over all tokens but padding and BOS.

    The encoder's rows and the decoder's are judged apart.
    """
    batches = [reference] if analysed is None else [reference, analysed]
    aligned = {on_source: _one_length(batches, on_source) for on_source in (False, True)}
    start = reference.codec.special("bos")
    bos = start is not None and all(bool((batch.prompts[:, 0] == start).all()) for batch in batches)
    totals: dict[Site, Tensor] = {}
    by_position: dict[Site, Tensor] = {}
    counts = dict.fromkeys(sites, 0)
    dtype = torch.float32
    for rows in executor.chunks(reference):
        feed = executor.feed(reference[rows])
        for site, value in executor.activations(feed, sites).items():
            counted = feed.mask(site.on_source)
            if bos and not site.on_source:
                counted[:, 0] = False
            dtype, value = value.dtype, value.double()
            totals[site] = totals.get(site, 0) + value[counted].sum(0)
            counts[site] += int(counted.sum())
            if aligned[site.on_source]:
                by_position[site] = by_position.get(site, 0) + value.sum(0)
    return Means(
        pooled={site: (total / max(counts[site], 1)).to(dtype) for site, total in totals.items()},
        by_position={site: (total / len(reference)).to(dtype) for site, total in by_position.items()},
        bos=bos,
    )


def _one_length(batches: list[Batch], on_source: bool) -> bool:
    sizes = [lengths(b.inputs) if on_source else lengths(b.prompts) + lengths(b.answers) for b in batches]
    return len(torch.cat(sizes).unique()) == 1
