"""A cached run, and the same run under many edits with only what they change computed again."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.backends.engine import forward
from interp.backends.engine.cells import Cells, Plan
from interp.backends.engine.distinct import prefix_owners
from interp.backends.engine.layout import Grid
from interp.backends.engine.weights import Weights
from interp.backends.replayable import RunOutput
from interp.edits.writes import PrefixIds, Write, apply_writes
from interp.models.feed import Feed
from interp.models.sites import Kind, Site, output_stack, sites
from interp.models.tokens import PAD

CHUNK_FLOATS = 3_500_000
"""Edits share a matrix product until its widest activation is this large: enough to fill the kernel, and small
enough for the allocator to reuse."""

INPUT_SITES = (Site("resid_pre", 0), Site("resid_pre", 0, "enc"))
"""The input's embeddings. A replay only ever reads them from the cached run, so no persistent edit is made again."""

_CACHED: tuple[Kind, ...] = ("resid_pre", "k", "v", "z")


@dataclass(frozen=True, eq=False)
class _Reach:
    """What one edit can change, and from which step of the encoder and of the decoder on."""

    index: int
    source: Bool[Tensor, " row"]
    output: Bool[Tensor, "row position"]
    first: tuple[tuple[int, int], tuple[int, int]]


class EngineRun:
    def __init__(
        self,
        weights: Weights,
        feed: Feed,
        persistent: Sequence[Write],
        record: Collection[Site],
        columns: Tensor | None,
        replayable: bool,
        memory_budget: float,
        beside: tuple[Feed, Collection[Site]] | None = None,
    ) -> None:
        """`beside` is as many other rows of a causal decoder to run in the same pass, and what to record of them."""
        self._w, self._feed, self._persistent, self._columns = weights, feed, persistent, columns
        self._chunk_floats = memory_budget * CHUNK_FLOATS
        self._encoded = Site("resid_post", weights.config.n_encoder_layers - 1, "enc")
        kept = set(record)
        if replayable:
            kept |= {self._encoded, *(site for kind in _CACHED for site in sites(weights.config, kind))}
        activations, others, count = dict[Site, Tensor](), dict[Site, Tensor](), len(feed.tokens)
        whole, read = (_both(feed, beside[0]), beside[1]) if beside else (feed, ())

        def visit(site: Site, value: Tensor) -> Tensor:
            value = apply_writes(persistent, site, value)
            if site in kept:
                activations[site] = value[:count].clone() if beside else value.contiguous()
            if site in read:
                others[site] = value[count:].clone()
            return value

        watched = kept | {*read, *(write.site for write in persistent)}
        hidden = forward.hidden(weights, whole, visit if watched else None, watched, read_only=not persistent)
        if beside:
            logits, theirs = forward.unembed(weights, hidden.unflatten(0, (2, -1)), feed, columns)
            self.beside = RunOutput(theirs, others)
        else:
            logits = forward.unembed(weights, hidden, feed, columns)
        self._hidden, self.outcome = hidden[:count], RunOutput(logits, activations)

    def replay(
        self, edits: Sequence[Sequence[Write]], frozen: bool, record: Collection[Site]
    ) -> Iterator[tuple[int, RunOutput]]:
        alike: dict[frozenset[Tensor], list[_Reach]] = {}  # edits that tell the same rows apart run together
        for index, pending in enumerate(edits):
            if not pending:
                yield index, self.outcome
                continue
            prefix_ids = frozenset(
                prefix_ids for write in (*self._persistent, *pending) for prefix_ids in write.prefix_ids
            )
            alike.setdefault(prefix_ids, []).append(self._reach(index, pending))
        for prefix_ids, reaches in alike.items():
            owner = self._owners(tuple(prefix_ids))
            cells = dict(zip(reaches, self._cell_counts(reaches, owner), strict=True))
            yield from ((reach.index, self.outcome) for reach in reaches if not cells[reach])
            for chunk in self._chunks([reach for reach in reaches if cells[reach]], cells):
                pending_writes = [edits[reach.index] for reach in chunk]
                outcomes = self._replay(chunk, pending_writes, owner, frozen, frozenset(record))
                yield from zip((reach.index for reach in chunk), outcomes, strict=True)

    def _reach(self, index: int, pending: Sequence[Write]) -> _Reach:
        c, real = self._w.config, self._feed.tokens != PAD
        source, output = torch.zeros_like(real[:, 0]), torch.zeros_like(real)
        in_encoder, in_decoder = [(c.n_encoder_layers, 0)], []
        first_reader = Site("resid_pre", 0, "dec") if c.summary else Site("k", 0, "cross")
        for write in pending:
            if write.site.on_source:
                source |= write.changes.any(1)
            else:
                output |= write.changes
            if write.site.stack == "enc":
                in_encoder.append(write.site.order)
            in_decoder.append((first_reader if write.site.stack == "enc" else write.site).order)
        output = output.cummax(1).values if c.causal else output.any(1, keepdim=True)
        output = (output | source[:, None]) & real
        return _Reach(index, source, output, (min(in_encoder), min(in_decoder)))

    def _owners(self, prefix_ids: PrefixIds) -> Int[Tensor, "row position"]:
        """For each token, one row that has the same prefix and is edited alike there."""
        feed = self._feed
        rows = torch.arange(len(feed.tokens), device=feed.tokens.device)
        if not self._w.config.pads_freely:
            return rows[:, None].expand_as(feed.tokens)
        every = torch.stack([feed.tokens, *prefix_ids], 2).flatten(1)
        every = torch.cat([feed.prompt_lengths[:, None], every], 1)  # the length fixes which positions an edit names
        owners = prefix_owners(every.cpu().numpy())[:, 1 + len(prefix_ids) :: 1 + len(prefix_ids)]
        return torch.from_numpy(owners.copy()).to(every.device)

    def _cell_counts(self, reaches: list[_Reach], owner: Tensor) -> list[int]:
        """For all edits at once, since a GPU must stop to hand over a number."""
        own = owner == torch.arange(len(owner), device=owner.device)[:, None]
        width = 0 if self._feed.source is None else self._feed.source.shape[1]
        return torch.stack([(r.output & own).sum() + r.source.sum() * width for r in reaches]).tolist()

    def _chunks(self, reaches: list[_Reach], counts: dict[_Reach, int]) -> Iterator[list[_Reach]]:
        c, feed = self._w.config, self._feed
        key_floats = max(feed.tokens.numel(), feed.side(True).numel()) * c.n_heads * c.d_head
        for _, alike in itertools.groupby(sorted(reaches, key=lambda r: r.first), key=lambda r: r.first):
            group = list(alike)
            cells, keys = sum(counts[reach] for reach in group), len(group) * key_floats
            floats = max(cells * max(c.d_mlp, 3 * c.d_model), keys, len(group) * self.outcome.logits.numel() // 2)
            count = min(len(group), math.ceil(floats / self._chunk_floats))
            for part in range(count):
                yield group[part * len(group) // count : (part + 1) * len(group) // count]

    def _replay(
        self, chunk: list[_Reach], edits: list[Sequence[Write]], owner: Tensor, frozen: bool, record: frozenset[Site]
    ) -> list[RunOutput]:
        w, feed, cached = self._w, self._feed, self.outcome.activations
        dirty, (in_encoder, in_decoder) = torch.stack([reach.output for reach in chunk]), chunk[0].first
        again = [write for write in self._persistent if write.site not in INPUT_SITES]
        plan = Plan(cached, again, edits, dirty.any(2).nonzero().T.contiguous(), frozen, record)
        memory = None
        if feed.source is not None:
            changed = torch.stack([reach.source for reach in chunk])[:, :, None].expand(-1, *feed.source.shape)
            source = Cells(plan, changed.contiguous(), owner[:, :1].expand_as(feed.source), in_encoder)
            entry = Site("resid_pre", in_encoder[0], "enc")
            memory = forward.encode(w, source.cached(entry if entry in cached else self._encoded), source, entry.layer)
        outputs = torch.zeros_like(dirty[0]).scatter(1, feed.scored, True)
        cells = Cells(plan, dirty, owner, in_decoder, outputs)
        entry = Site("resid_pre", in_decoder[0], output_stack(w.config))
        x = cells.cached(entry)
        if memory is not None and w.config.summary and in_decoder == Site("resid_pre", 0, "dec").order:
            edit, row = changed[:, :, 0].nonzero().T
            by_row = memory[0].unflatten(0, (len(row), changed.shape[2])), Grid()
            x[cells.slots[edit, row, 0]] = forward.decoder_input(w, feed.tokens[row, :1], by_row)[:, 0]
        x = forward.decode(w, x, cells, memory, entry.layer)
        slots = cells.onward(last=True).slots.gather(2, feed.scored.expand(len(chunk), -1, -1))
        places = torch.arange(feed.scored.numel(), device=x.device).view_as(feed.scored)
        logits = forward.unembed(w, Cells.spread(x, slots, self._hidden.flatten(0, 1), places), feed, self._columns)
        return [
            RunOutput(
                logits[i], {site: plan.recorded[site][i] if site in plan.recorded else cached[site] for site in record}
            )
            for i in range(len(chunk))
        ]


def _both(first: Feed, second: Feed) -> Feed:
    tokens, scored, lengths = zip(*((x.tokens, x.scored, x.prompt_lengths) for x in (first, second)), strict=True)
    return Feed(torch.cat(tokens), torch.cat(scored), torch.cat(lengths))
