"""Steering vectors that need no corrupt prompts: between two answers to a prompt, and between two classes of text."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.backends.backend import Backend
from interp.data.batch import Batch
from interp.edits.writes import index_of
from interp.measure.places import Place, values_at
from interp.measure.recording import finite_activations, outcomes, zero_at_padding
from interp.models.sites import Component
from interp.models.tokens import PAD, joined, lengths, unpadded

Vector = Float[Tensor, " feature"]


def differing_tokens(batch: Batch) -> list[tuple[slice, slice]]:
    """For each example, the right and the wrong answer less the start and the end that they share.

    Of "(A)" and "(B)" that leaves the letter. Each answer keeps at least one token.
    """
    assert batch.wrong is not None
    found = []
    for right, wrong in zip(map(unpadded, batch.answers), map(unpadded, batch.wrong), strict=True):
        spare = min(len(right), len(wrong)) - 1
        start = min(_shared(right, wrong), spare)
        end = min(_shared(right[::-1], wrong[::-1]), spare - start)
        found.append((slice(start, len(right) - end), slice(start, len(wrong) - end)))
    return found


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    unequal = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(unequal, min(len(first), len(second)))


def answer_differences(backend: Backend, batch: Batch, parts: Sequence[Component]) -> list[Vector]:
    """At each component, the mean activation on the right answer's `differing_tokens` less that on the wrong one's."""
    both = batch.with_wrong_rows()
    rights, wrongs = zip(*differing_tokens(batch), strict=True)
    start, stop = torch.tensor([(part.start, part.stop) for part in (*rights, *wrongs)]).T
    read = both.answers.masked_fill(torch.arange(both.answers.shape[1]) >= stop[:, None], PAD)
    both = replace(both, answers=joined(read, torch.zeros_like(read[:, :1])))  # an answer's last token is not fed
    both.check_fits(backend.config)
    first = lengths(both.prompts) + start
    signs = torch.tensor([1.0, -1.0]).repeat_interleave(len(batch))
    weights = signs.double() / (stop - start) / len(batch)

    sites = {part.site for part in parts}
    backend.check_readable(both, sites)
    sums = [torch.zeros((), dtype=torch.float64) for _ in parts]
    for rows, feed, outcome in outcomes(backend, both, sites):
        places = torch.arange(feed.tokens.shape[1], device=backend.device)
        chosen = feed.mask(False) & (places >= first[rows, None].to(backend.device))
        for number, part in enumerate(parts):
            values = zero_at_padding(outcome.activations[part.site][:, :, index_of(part)].float(), chosen)
            sums[number] = sums[number] + weights[rows] @ finite_activations(values.sum(1).cpu()).double()
    return [total.float() for total in sums]


def class_differences(
    backend: Backend, batch: Batch, places: Sequence[Place], in_second: Bool[Tensor, " example"]
) -> list[Vector]:
    """At each place, the mean activation of the second class less that of the first. Mere rounding is made zero."""
    members = torch.stack([~in_second, in_second]).double()
    weights = members / members.sum(1, keepdim=True)
    means = [torch.zeros(2, place.width(backend.config), dtype=torch.float64) for place in places]
    for rows, values in values_at(backend, batch, places):
        for both, own in zip(means, values, strict=True):
            both += weights[:, rows] @ own.double()
    return [((second - first) * ((second - first).norm() > 1e-5 * first.norm())).float() for first, second in means]
