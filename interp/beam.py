"""Beam search on the engine, with cached keys and values. A beam of 1 is greedy generation."""

from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Int
from torch import Tensor

from interp.data import PAD, Batch, Feed, lengths, trimmed
from interp.edits import Edit, Means, Write, by_site
from interp.engine import forward
from interp.engine.layout import Grid
from interp.engine.weights import Weights
from interp.errors import InputError
from interp.executor import Executor
from interp.generation import room_for
from interp.sites import Site

MAX_BEAM = 200
_LOGITS_AT_ONCE = 4_000_000


def check_beam(beam: int) -> None:
    if not 1 <= beam <= MAX_BEAM:
        raise InputError(f"beam must be 1 to {MAX_BEAM}, not {beam}")


def search(
    executor: Executor, batch: Batch, limit: int | Int[Tensor, " row"], beam: int, edit: Edit | None = None
) -> Int[Tensor, "row answer"]:
    """Each prompt's best continuation, by mean log-probability a token. An edit may put zeros or means anywhere.

    A hypothesis that ends leaves the beam and narrows it by one, so a row's search ends with `beam` of them.
    """
    check_beam(beam)
    config, weights = executor.config, executor.weights
    if weights is None or not config.generates:
        raise InputError("beam search needs a causal model that runs on the engine")
    room = room_for(config, batch, limit)
    best = torch.full((len(batch), int(room.max())), PAD)
    # Rows of one shape need no padding, so none can depend on its neighbours.
    shapes = torch.stack([lengths(batch.prompts), lengths(batch.inputs), room], 1).unique(dim=0, return_inverse=True)[1]
    size = max(1, min(_LOGITS_AT_ONCE // config.outputs, 2048) // beam)
    for shape in shapes.unique():
        for rows in (shapes == shape).nonzero()[:, 0].split(size):
            feed = executor.feed(replace(batch[rows], answers=batch.answers[rows, :1]))
            found = _search(weights, feed, int(room[rows[0]]), beam, batch.codec.special("end"), edit)
            best[rows, : found.shape[1]] = found.cpu()
    return trimmed(best)


@dataclass(frozen=True, eq=False)
class _Newest(Grid):
    """The tokens from `start` on. The keys and values of those before are in `cache`, which grows."""

    cache: dict[Site, Tensor] = field(default_factory=dict)

    def as_keys(self, site: Site, value: Tensor) -> Tensor:
        if site not in self.cache:
            self.cache[site] = value
        elif value.shape[1]:
            self.cache[site] = torch.cat([self.cache[site], value], 1)
        return self.cache[site]


def _newest(start: int, cache: dict[Site, Tensor], edit: Edit | None) -> _Newest:
    if edit is None:
        return _Newest(start=start, cache=cache)
    assert edit.source != "other" and edit.positions is None
    heads, means = by_site(edit.components), edit.source if isinstance(edit.source, Means) else None

    def edited(site: Site, value: Tensor) -> Tensor:
        replacement = means.table(site, start + value.shape[1])[start:] if means else value.new_zeros(())
        everywhere = value.new_ones(value.shape[:2], dtype=torch.bool)
        return Write(site, heads[site], everywhere, replacement, everywhere).applied(value)

    return _Newest(callback=edited, watched=heads, start=start, cache=cache)


@torch.no_grad()
def _search(w: Weights, feed: Feed, steps: int, beam: int, end: int | None, edit: Edit | None) -> Tensor:
    """The hypotheses still alive are one flat list, in order of row; `owner` is the row of each."""
    rows, device, cache = len(feed.tokens), feed.tokens.device, dict[Site, Tensor]()
    memory = None
    if feed.source is not None:
        encoded, _ = forward.encode(w, forward.embed(w, "enc", feed.source), _newest(0, {}, edit))
        memory = encoded, _newest(0, cache, edit)
    owner, totals = torch.arange(rows, device=device), torch.zeros(rows, device=device)
    width = torch.full_like(owner, beam)
    best, best_mean = feed.tokens.new_full((rows, steps), PAD), torch.full((rows,), -torch.inf, device=device)
    made, tokens, start = feed.tokens[:, :0], feed.tokens, 0
    for step in range(1, steps + 1):
        x = forward.decode(w, forward.decoder_input(w, tokens, memory, start), _newest(start, cache, edit), memory)
        logits = w.linear("unembed", x[:, -1])
        if not logits.sum().isfinite():
            raise InputError("the model's logits are not finite")
        parent, token, totals = _extended(totals[:, None] + logits.log_softmax(1).float(), owner, width, beam)
        owner, made = owner[parent], torch.cat([made[parent], token[:, None]], 1)
        ended = (token == end) if step < steps and end is not None else torch.full_like(token, step == steps).bool()
        for index in ended.nonzero()[:, 0].tolist():
            row = int(owner[index])
            width[row] -= 1
            if totals[index] / step > best_mean[row]:
                best[row, :step], best_mean[row] = made[index], totals[index] / step
        if ended.all():
            break
        parent, owner, totals, made = (values[~ended] for values in (parent, owner, totals, made))
        cache.update({site: value[parent] for site, value in cache.items()})
        tokens, start = made[:, -1:], start + tokens.shape[1]
        if memory is not None:  # its keys and values are all in the cache now
            memory = memory[0].new_empty(len(parent), 0, memory[0].shape[2]), memory[1]
    return best


def _extended(totals: Tensor, owner: Tensor, width: Tensor, beam: int) -> tuple[Tensor, Tensor, Tensor]:
    """From `totals[hypothesis, token]`, each row's `width` best: their parents, tokens and totals."""
    values, tokens = totals.topk(min(beam, totals.shape[1]))
    first = torch.searchsorted(owner, torch.arange(len(width), device=owner.device))
    table = values.new_full((len(width), beam, values.shape[1]), -torch.inf)
    table[owner, torch.arange(len(owner), device=owner.device) - first[owner]] = values
    kept, places = table.flatten(1).topk(beam)
    row, rank = ((torch.arange(beam, device=owner.device) < width[:, None]) & kept.isfinite()).nonzero().T
    parent = first[row] + places[row, rank] // values.shape[1]
    return parent, tokens[parent, places[row, rank] % values.shape[1]], kept[row, rank]
