"""A cached run, and the same run under many edits with only what they change computed again."""

import bisect
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.backends.engine import forward
from interp.backends.engine.branches import Branches
from interp.backends.engine.cells import Cells, Plan
from interp.backends.engine.distinct import prefix_owners
from interp.backends.engine.grouping import Extent, Group, Grouping, Order
from interp.backends.engine.layout import Grid
from interp.backends.engine.opening import Opening
from interp.backends.engine.recorded_pass import RecordedPass
from interp.backends.engine.remembered import Remembered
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

_CACHED: tuple[Kind, ...] = ("resid_pre", "k", "v", "z", "router")


@dataclass(frozen=True, eq=False)
class _Reach:
    """What one edit can change, and from which step of the encoder and of the decoder on."""

    source: Bool[Tensor, " row"]
    output: Bool[Tensor, "row position"]
    first: tuple[Order, Order]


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
        openings: Sequence[Opening] = (),
        remembered: Remembered | None = None,
    ) -> None:
        """`beside` is as many other rows of a causal decoder to run in the same pass, and what to record of them."""
        self._w, self._feed, self._persistent, self._columns = weights, feed, persistent, columns
        self._chunk_floats = memory_budget * CHUNK_FLOATS
        self._encoded = Site("resid_post", weights.config.n_encoder_layers - 1, "enc")
        cached = {site for kind in _CACHED for site in sites(weights.config, kind)} if replayable else set()
        if replayable and weights.config.has_encoder:
            cached.add(self._encoded)
        count = len(feed.tokens)
        whole, read = (_both(feed, beside[0]), beside[1]) if beside else (feed, ())

        made = RecordedPass(weights, whole, persistent, openings, remembered)
        own = made.keep(slice(count), record, cached)
        others = made.keep(slice(count, None), read)
        hidden = made.run(logits=replayable or columns is None or columns.shape[1] > 0)
        if beside:
            logits, theirs = forward.unembed(weights, hidden.unflatten(0, (2, -1)), feed, columns)
            self.beside = RunOutput(theirs, others.activations())
        else:
            logits = forward.unembed(weights, hidden, feed, columns)
        self._hidden = hidden[:count]
        self.outcome = RunOutput(logits, own.activations(), self._every_logit(self._hidden))

    def replay(
        self, edits: Sequence[Sequence[Write]], frozen: bool, record: Collection[Site]
    ) -> Iterator[tuple[int, RunOutput]]:
        alike: dict[frozenset[Tensor], dict[int, _Reach]] = {}  # edits that tell the same rows apart run together
        for number, pending in enumerate(edits):
            if not pending:
                yield number, self.outcome
                continue
            prefix_ids = frozenset(
                prefix_ids for write in (*self._persistent, *pending) for prefix_ids in write.prefix_ids
            )
            alike.setdefault(prefix_ids, {})[number] = self._reach(pending)
        grouping = Grouping(self._w.config, self._feed, self.outcome.logits.numel(), self._chunk_floats)
        again = [write for write in self._persistent if write.site not in INPUT_SITES]
        for prefix_ids, reaches in alike.items():
            owner = self._owners(tuple(prefix_ids))
            if self._w.config.extras.routing:  # rows that share a cell must agree, even on a tie between experts
                reaches = {n: replace(reach, output=reach.output.gather(0, owner)) for n, reach in reaches.items()}
            extents = self._extents(reaches, owner)
            yield from ((extent.number, self.outcome) for extent in extents if not extent.cells)
            for group in grouping.groups([extent for extent in extents if extent.cells]):
                numbers = [extent.number for extent in group.edits]
                plan = Plan(self.outcome.activations, again, [edits[n] for n in numbers], frozen, frozenset(record))
                yield from zip(numbers, self._replay(group, [reaches[n] for n in numbers], plan, owner), strict=True)

    def _every_logit(self, hidden: Tensor) -> Callable[[], Tensor]:
        return partial(forward.unembed, self._w, hidden, self._feed)

    def _reach(self, pending: Sequence[Write]) -> _Reach:
        c, real = self._w.config, self._feed.tokens != PAD
        source, output = torch.zeros_like(real[:, 0]), torch.zeros_like(real)
        in_encoder, in_decoder = [(c.n_encoder_layers, 0)], []
        first_reader = Site("resid_pre", 0, "dec") if c.summary else Site("k", 0, "cross")
        for write in pending:
            if write.site.on_source:
                source |= write.changes.any(1)
            else:
                output |= self._changes(write)
            if write.site.stack == "enc":
                in_encoder.append(write.site.order)
            in_decoder.append((first_reader if write.site.stack == "enc" else write.site).order)
        output = output.cummax(1).values if c.causal else output.any(1, keepdim=True)
        output = (output | source[:, None]) & real
        return _Reach(source, output, (min(in_encoder), min(in_decoder)))

    def _changes(self, write: Write) -> Bool[Tensor, "row position"]:
        """An expert's output is zero at most tokens, and many edits leave it so."""
        site = write.site
        if site.kind != "expert" or any(other.site == site for other in self._persistent):
            return write.changes
        weights = self.outcome.activations[site.at("router")][:, :, site.expert]
        unsent = weights.new_zeros(*weights.shape, self._w.config.d_model)
        return write.changes & ((weights != 0) | apply_writes([write], site, unsent).any(2))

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

    def _extents(self, reaches: dict[int, _Reach], owner: Tensor) -> list[Extent]:
        """For all edits at once, since a GPU must stop to hand over a number."""
        own = owner == torch.arange(len(owner), device=owner.device)[:, None]
        width = 0 if self._feed.source is None else self._feed.source.shape[1]
        cells = torch.stack([(reach.output & own).sum() + reach.source.sum() * width for reach in reaches.values()])
        longest = torch.stack([reach.output.sum(1).max() for reach in reaches.values()])
        sizes = zip(reaches.items(), torch.stack([cells, longest], 1).tolist(), strict=True)
        return [Extent(number, reach.first, *size) for (number, reach), size in sizes]

    def _replay(self, group: Group, reaches: list[_Reach], plan: Plan, owner: Tensor) -> list[RunOutput]:
        feed = self._feed
        dirty = torch.stack([reach.output for reach in reaches])
        outputs = torch.zeros_like(dirty[0]).scatter(1, feed.scored, True)
        kind = Branches if group.late else Cells
        first = reaches[0].first[1]
        if feed.source is None:
            x, cells = self._joining(reaches, lambda count: kind(plan, dirty[:count], owner, first, outputs))
        else:
            cells = Cells(plan, dirty, owner, first, outputs)
            x = self._through_both_stacks(reaches, cells)
        slots = cells.onward(last=True).slots.gather(2, feed.scored.expand(len(reaches), -1, -1))
        places = torch.arange(feed.scored.numel(), device=x.device).view_as(feed.scored)
        hidden = Cells.spread(x, slots, self._hidden.flatten(0, 1), places)
        has_own_logits = self._columns is None and self._w.config.architecture != "classifier"
        if has_own_logits and len(x) < slots.numel():  # a token that an edit does not change keeps its logits too
            logits = Cells.spread(forward.unembed(self._w, x, feed), slots, self.outcome.logits.flatten(0, 1), places)
        else:
            logits = forward.unembed(self._w, hidden, feed, self._columns)

        def recorded(site: Site, edit: int) -> Tensor:
            return plan.recorded[site][edit] if edit < len(plan.recorded.get(site, ())) else plan.cached[site]

        return [
            RunOutput(logits[edit], {site: recorded(site, edit) for site in plan.record}, self._every_logit(own))
            for edit, own in enumerate(hidden)
        ]

    def _joining(self, reaches: list[_Reach], layout_of: Callable[[int], Cells]) -> tuple[Tensor, Cells]:
        """Run a model with no encoder. Each edit joins the pass at its own layer, after those that began below it."""
        layers = [reach.first[1][0] for reach in reaches]
        entries = sorted(set(layers))
        x = self._hidden.new_empty(0, self._w.config.d_model)
        for layer, stop in itertools.zip_longest(entries, entries[1:]):
            cells = layout_of(bisect.bisect_right(layers, layer))
            entering = cells.cached(Site("resid_pre", layer, output_stack(self._w.config)))
            entering[: len(x)] = x
            x = forward.decode(self._w, entering, cells, None, layer, stop, self._feed.tokens)
        return x, cells

    def _through_both_stacks(self, reaches: list[_Reach], cells: Cells) -> Tensor:
        w, feed = self._w, self._feed
        assert feed.source is not None
        in_encoder, in_decoder = reaches[0].first
        changed = torch.stack([reach.source for reach in reaches])[:, :, None].expand(-1, *feed.source.shape)
        owner = cells.owner[:, :1].expand_as(feed.source)
        source = Cells(cells.plan, changed.contiguous(), owner, in_encoder, other=cells)
        entry = Site("resid_pre", in_encoder[0], "enc")
        x = source.cached(entry if entry in cells.plan.cached else self._encoded)
        memory = forward.encode(w, x, source, entry.layer)

        entry = Site("resid_pre", in_decoder[0], "dec")
        x = cells.cached(entry)
        if w.config.summary and in_decoder == Site("resid_pre", 0, "dec").order:
            edit, row = changed[:, :, 0].nonzero().T
            by_row = memory[0].unflatten(0, (len(row), changed.shape[2])), Grid()
            x[cells.slots[edit, row, 0]] = forward.decoder_input(w, feed.tokens[row, :1], by_row)[:, 0]
        return forward.decode(w, x, cells, memory, entry.layer)


def _both(first: Feed, second: Feed) -> Feed:
    tokens, scored, lengths = zip(*((x.tokens, x.scored, x.prompt_lengths) for x in (first, second)), strict=True)
    return Feed(torch.cat(tokens), torch.cat(scored), torch.cat(lengths))
