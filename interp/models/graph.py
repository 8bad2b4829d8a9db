"""A model's computational graph.

A sender writes to the residual stream: an embedding, a head or an MLP. A reader takes its input from the stream: a
head's q, k or v, an MLP, or the logits. There is an edge from each sender to every later reader of the same stream.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.errors import InputError
from interp.models.config import Config
from interp.models.sites import Component, Kind, Site, Stack, keys_of, output_stack

ARROW = "->"
MAX_EDGES = 2_000_000

Mask = Bool[Tensor, "reader sender"]
"""The edges that are kept."""


@dataclass(frozen=True)
class Port:
    """The readers at one point of a residual stream, and the senders that have written to it before that point."""

    readers: slice
    senders: slice
    kinds: tuple[Kind, ...] = ()
    """For attention, which of q, k and v the readers are, in order."""


@dataclass(frozen=True)
class Stage:
    """Nodes that are computed together.

    `site` says which: an embedding (`resid_pre`), a layer's heads (`z`), an MLP (`mlp_out`) or the logits
    (`resid_post`); in Gemma 4, also a per-layer embedding (`ple_out`). Cross-attention has two ports, since it reads
    two streams. The first embedding has none, unless the encoder's summary is added to it.
    """

    site: Site
    ports: tuple[Port, ...]
    senders: slice

    @property
    def reads_tokens(self) -> bool:
        """Whether its output differs between two prompts even if no edge reaches it."""
        return self.site.kind in ("resid_pre", "ple_out")

    @property
    def readers(self) -> slice:
        return slice(self.ports[0].readers.start, self.ports[-1].readers.stop) if self.ports else slice(0, 0)


class Graph:
    """Senders and readers are numbered in the order of the forward pass. `full` is the mask of all edges."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.senders: list[str] = []
        self.readers: list[str] = []
        self.stages: list[Stage] = []
        source = self._add_stack("enc", config.n_encoder_layers, None) if config.has_encoder else None
        stream = self._add_stack(output_stack(config), config.n_layers, source)
        last = Site("resid_post", config.n_layers - 1, output_stack(config))
        self._add_stage(last, [self._port(["logits"], stream)], [])
        ports = [port for stage in self.stages for port in stage.ports]
        if (count := sum(_size(port.readers) * _size(port.senders) for port in ports)) > MAX_EDGES:
            raise InputError(f"this model's graph has {count:,} edges, more than the limit of {MAX_EDGES:,}")
        self.full = torch.zeros(len(self.readers), len(self.senders), dtype=torch.bool)
        for port in ports:
            self.full[port.readers, port.senders] = True

    def __len__(self) -> int:
        return len(self.edges)

    @cached_property
    def edges(self) -> Int[Tensor, "edge 2"]:
        """Each edge's reader and sender. An edge's number is its index here."""
        return self.full.nonzero()

    @cached_property
    def stage_at(self) -> dict[Site, Stage]:
        return {stage.site: stage for stage in self.stages}

    @cached_property
    def names(self) -> list[str]:
        return [f"{self.senders[sender]}{ARROW}{self.readers[reader]}" for reader, sender in self.edges.tolist()]

    @cached_property
    def inputs(self) -> Bool[Tensor, "sender reader"]:
        """The readers that are each sender's inputs. In grouped-query attention, several heads share a k and a v."""
        found = torch.zeros_like(self.full.T)
        for stage in self.stages:
            if stage.site.kind != "z":
                found[stage.senders, stage.readers] = True
                continue
            heads = self.config.attention(stage.site.layer)
            queries = slice(stage.readers.start, stage.readers.start + heads.n_heads)
            found[stage.senders, queries] = torch.eye(heads.n_heads, dtype=torch.bool)
            with_keys = self.stage_at[keys_of(self.config, stage.site).at("z")].readers
            keys_and_values = slice(with_keys.stop - 2 * heads.kv_heads, with_keys.stop)
            shared = torch.eye(heads.kv_heads, dtype=torch.bool).repeat_interleave(heads.n_heads // heads.kv_heads, 0)
            found[stage.senders, keys_and_values] = shared.repeat(1, 2)
        return found

    def mask(self, numbers: Int[Tensor, " edge"]) -> Mask:
        return torch.zeros_like(self.full).index_put(tuple(self.edges[numbers].T), torch.tensor(True))

    def numbers(self, mask: Mask) -> Int[Tensor, " edge"]:
        return mask[self.full].nonzero()[:, 0]

    def connected(self, mask: Mask) -> Mask:
        """Drop the edges that are on no path from an embedding to the logits, since they cannot affect the output."""
        mask = mask.clone()
        reached = torch.zeros(len(self.readers), dtype=torch.bool)
        for stage in self.stages:
            reached[stage.readers] = mask[stage.readers].any(1)
            if not stage.reads_tokens:
                mask[:, stage.senders] &= (self.inputs[stage.senders] & reached).any(1)
        heard = torch.zeros(len(self.senders), dtype=torch.bool)
        for stage in reversed(self.stages[:-1]):
            heard[stage.senders] = mask[:, stage.senders].any(0)
            mask[stage.readers] &= (self.inputs[:, stage.readers].T & heard).any(1)[:, None]
        return mask

    def connected_top(self, ranked: Int[Tensor, " edge"], count: int) -> Int[Tensor, " kept"]:
        """The top `count` edges without those that `connected` drops, still in rank order."""
        return ranked[self.connected(self.mask(ranked[:count]))[self.full][ranked]]

    def _add_stack(self, stack: Stack, depth: int, source: slice | None) -> slice:
        c = self.config
        start = len(self.senders)
        embed = f"{stack}.embed".lstrip(".")

        def so_far() -> slice:
            return slice(start, len(self.senders))

        summary = [self._port([embed], source)] if source and c.summary else []
        self._add_stage(Site("resid_pre", 0, stack), summary, [embed])
        for layer in range(depth):
            site = Site("z", layer, stack)
            before = so_far()
            kinds: tuple[Kind, ...] = ("q", "k", "v") if c.attention(layer).keys_from is None else ("q",)
            self._add_heads(site, [self._head_port(site, kinds, before)])
            if source:
                cross = Site("z", layer, "cross")
                ports = [self._head_port(cross, ("q",), so_far()), self._head_port(cross, ("k", "v"), source)]
                self._add_heads(cross, ports)
            if c.d_mlp:
                self._add_node(site.at("mlp_out"), before if c.parallel_attn_mlp else so_far())
            if c.extras.ple_width:
                self._add_node(site.at("ple_out"), so_far())
        return so_far()

    def _add_node(self, site: Site, senders: slice) -> None:
        name = [str(Component(site))]
        self._add_stage(site, [self._port(name, senders)], name)

    def _add_heads(self, site: Site, ports: list[Port]) -> None:
        self._add_stage(site, ports, [str(Component(site, head)) for head in range(self.config.n_heads)])

    def _add_stage(self, site: Site, ports: list[Port], senders: list[str]) -> None:
        self.stages.append(Stage(site, tuple(ports), _appended(self.senders, senders)))

    def _head_port(self, site: Site, kinds: tuple[Kind, ...], senders: slice) -> Port:
        heads = self.config.attention(site.layer)
        counts = {kind: heads.n_heads if kind == "q" else heads.kv_heads for kind in kinds}
        names = [str(Component(site.at(kind), head)) for kind, count in counts.items() for head in range(count)]
        return Port(_appended(self.readers, names), senders, kinds)

    def _port(self, readers: list[str], senders: slice) -> Port:
        return Port(_appended(self.readers, readers), senders)


def _appended(names: list[str], more: list[str]) -> slice:
    names += more
    return slice(len(names) - len(more), len(names))


def _size(span: slice) -> int:
    return span.stop - span.start
