"""The graph files of the MIB benchmark: a model's `cfg`, and `in_graph` and `score` for its `nodes` and `edges`.

There every query head has keys and values of its own. Under grouped-query attention, one of our edges into a k or a v
is therefore several of MIB's, one for each head of the group.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from interp.errors import InputError, require_choice, shown, whole_number
from interp.models.config import Config
from interp.models.graph import ARROW, Graph, Mask
from interp.models.sites import sites

_NUMBER = "(?:0|[1-9][0-9]*)"
_HEAD = rf"a{_NUMBER}\.h{_NUMBER}"
_MLP = f"m{_NUMBER}"
_NODE = re.compile(f"input|logits|{_HEAD}|{_MLP}")
_EDGE = re.compile(f"(input|{_HEAD}|{_MLP}){ARROW}(logits|{_HEAD}<[qkv]>|{_MLP})")
_KV_HEADS = "n_key_value_heads"
"""MIB keeps a key of `cfg` that it does not know, so our files can say how heads are grouped."""


@dataclass(frozen=True, eq=False)
class MibGraph:
    """A file as it was read. Its names are MIB's."""

    text: str
    cfg: Mapping[str, Any]
    listed: list[str]
    kept: list[str]
    scores: list[float] | None
    """Of the listed edges, if they rank them."""
    warnings: list[str]

    def edges(self, config: Config | None = None) -> list[str]:
        """The circuit in our names. Without a model, heads share keys and values only if `cfg` says so."""
        kv_heads = self.cfg.get(_KV_HEADS) or self.cfg["n_heads"]
        if config:
            self._require_shape(config)
            kv_heads = config.kv_heads
        group = self.cfg["n_heads"] // kv_heads
        names = [_our_edge(edge, group) for edge in self.kept]
        counts = Counter(names)
        for edge, name in zip(self.kept, names, strict=True):
            if name.endswith((".k", ".v")) and counts[name] < group:
                raise InputError(
                    f"the circuit has {edge}, but that edge for only {counts[name]} of the {group} heads that share "
                    "its keys and values in this model; Headwise keeps or cuts it for all of them together, so give "
                    "them the same in_graph"
                )
        return list(counts)

    def scores_on(self, graph: Graph) -> np.ndarray | None:
        """By edge number. As in MIB, an edge that is not listed scores 0. A group's scores add up."""
        numbers = {name: number for number, name in enumerate(graph.names)}
        group = _group(graph.config)
        names = [_our_edge(edge, group) for edge in self.listed]
        for edge, name in zip(self.listed, names, strict=True):
            if name not in numbers:
                raise InputError(f"the circuit's file lists {edge}, but a model with its cfg has no such edge")
        if self.scores is None:
            return None
        return np.bincount([numbers[name] for name in names], self.scores, len(graph))

    def may_be_misread(self) -> bool:
        """Whether `edges()` could pass for other edges under grouped-query attention, with half the keys or fewer."""
        heads = [int(found[1]) for edge in self.kept if (found := re.search(r"h(\d+)<[kv]>", edge))]
        return _KV_HEADS not in self.cfg and bool(heads) and max(heads) < self.cfg["n_heads"] // 2

    def _require_shape(self, config: Config) -> None:
        own = cfg_of(config)
        differing = [key for key in own if self.cfg.get(key) not in (None, own[key])]
        if differing:
            theirs = ", ".join(f"{key}={self.cfg[key]}" for key in differing)
            ours = ", ".join(f"{key}={own[key]}" for key in differing)
            raise InputError(
                f"the circuit is of a model with {theirs}, but this one has {ours}; use the model it was found in"
            )


def has_same_graph(config: Config) -> bool:
    """Whether MIB gives this model the edges that we do, so that areas over them are the benchmark's."""
    return not config.has_encoder and bool(config.d_mlp) and _group(config) == 1 and _has_like_layers(config)


def cfg_of(config: Config) -> dict[str, Any]:
    if config.has_encoder or not config.d_mlp:
        raise InputError(
            "MIB's graphs are of one stack of layers with an MLP in each, but this model "
            f"{'is an encoder-decoder' if config.has_encoder else 'has no MLPs'}; use Headwise's own circuit format"
        )
    if not _has_like_layers(config):
        raise InputError(
            "MIB's graphs are of layers that are all alike and have only heads and an MLP, but this model's share or "
            "regroup their keys, or have embeddings of their own; use Headwise's own circuit format"
        )
    shape = {name: getattr(config, name) for name in ("n_layers", "n_heads", "parallel_attn_mlp", "d_model")}
    return shape | {_KV_HEADS: config.kv_heads}


def read(parts: Mapping[str, Any], text: str) -> MibGraph:
    """`parts` is the parsed `text`. Only the edges' `in_graph` decides the circuit, as in MIB's own evaluation."""
    for key in parts:
        require_choice("key", key, ("cfg", "nodes", "edges"))
    for key in ("cfg", "nodes", "edges"):
        if not isinstance(parts.get(key), dict):
            raise InputError(f"a MIB graph has objects under cfg, nodes and edges, but {key} is missing or is not one")
    cfg = _checked_cfg(parts["cfg"])
    edges = parts["edges"]
    nodes = {name: node if isinstance(node, dict) else {"in_graph": node} for name, node in parts["nodes"].items()}
    inside = set(_in_graph(nodes, _NODE, "a node, like input, a9.h9, m0 or logits"))
    kept = _in_graph(edges, _EDGE, "an edge, like a5.h5->a8.h6<v> or m0->logits")
    used = {end.partition("<")[0] for edge in kept for end in edge.split(ARROW)}
    for name, node in nodes.items():
        neurons = node.get("neurons", [])
        keeps_all = isinstance(neurons, list) and all(neurons)
        if name in used and not keeps_all:
            raise InputError(f"it keeps only some neurons of {name}, and an edge here carries a node's whole output")
    scores, warnings = _scores(edges)
    disputed = [name for name in nodes if (name in inside) != (name in used) and name not in ("input", "logits")]
    if disputed:
        warnings.append(
            f"The file's nodes and edges disagree on whether {disputed[0]} is in the circuit "
            f"({len(disputed)} such in all). As in MIB, the edges' in_graph decides."
        )
    if scores is None and any("score" in node for node in nodes.values()):
        warnings.append("The file scores nodes, but CMD and CPR here rank edges, so they are not measured.")
    if not kept:
        warnings.append("No edge of the file has in_graph set, so its circuit is empty.")
    return MibGraph(text, cfg, list(edges), kept, scores, warnings)


def to_bytes(graph: Graph, mask: Mask, scores: np.ndarray | None) -> bytes:
    """Every edge of the model. Without `scores`, those in the circuit score 1 and the others 0."""
    cfg = cfg_of(graph.config)
    group = _group(graph.config)
    kept = mask[graph.full].tolist()
    values = kept if scores is None else scores.tolist()
    senders = [next(_their_names(name, group)) for name in graph.senders]
    readers = [list(_their_names(name, group)) for name in graph.readers]
    edges = {}
    used = {"logits"}
    for (reader, sender), inside, score in zip(graph.edges.tolist(), kept, values, strict=True):
        for name in readers[reader]:
            share = float(score) if scores is None else score / len(readers[reader])
            edges[f"{senders[sender]}{ARROW}{name}"] = {"score": share, "in_graph": inside}
            if inside:
                used |= {senders[sender], name.partition("<")[0]}
    nodes = {name: {"in_graph": name in used} for name in [*senders, "logits"]}
    if scores is not None:
        cfg["scores_are_estimates"] = True
    return json.dumps({"cfg": cfg, "nodes": nodes, "edges": edges}, allow_nan=False).encode()


def grouping_warnings(config: Config, *, saving: bool) -> list[str]:
    """A circuit carries over exactly between shared keys and values and MIB's separate ones, but its scores do not."""
    group = _group(config)
    if group == 1:
        return []
    done = "The file's scores for them are added up"
    if saving:
        done = "In the MIB file each has an equal part of the shared edge's score"
    return [
        f"{group} heads of this model share keys and values, where MIB gives each its own edges. {done}, so MIB's own "
        "CMD and CPR will differ from ours."
    ]


def _checked_cfg(given: Mapping[str, Any]) -> dict[str, Any]:
    cfg = dict(given)
    optional = [key for key in ("d_model", _KV_HEADS) if cfg.get(key) is not None]
    for key in ("n_layers", "n_heads", *optional):
        size = _number(cfg.get(key))
        cfg[key] = whole_number(f"cfg's {key}", int(size) if size.is_integer() else cfg.get(key), 1)
    if cfg["n_heads"] % (cfg.get(_KV_HEADS) or 1):
        raise InputError(f"cfg's {_KV_HEADS}, {cfg[_KV_HEADS]}, does not divide its n_heads, {cfg['n_heads']}")
    parallel = cfg.get("parallel_attn_mlp")
    if parallel not in (True, False):
        raise InputError(f"cfg's parallel_attn_mlp must be true or false, not {shown(parallel)}")
    return cfg


def _in_graph(entries: Mapping[str, Any], pattern: re.Pattern[str], what: str) -> list[str]:
    for name, entry in entries.items():
        if not pattern.fullmatch(name):
            raise InputError(f"{shown(name)} is not the name of {what}")
        if not isinstance(entry, dict) or entry.get("in_graph") not in (True, False):
            raise InputError(f'{name} needs "in_graph": true or false, but it has {shown(entry)}')
    return [name for name, entry in entries.items() if entry["in_graph"]]


def _scores(edges: Mapping[str, Any]) -> tuple[list[float] | None, list[str]]:
    """Two values, such as 1 and 0, only repeat `in_graph`, and rank nothing."""
    if not any("score" in edge for edge in edges.values()):
        return None, []
    scores = [_number(edge.get("score")) for edge in edges.values()]
    for name, score in zip(edges, scores, strict=True):
        if not math.isfinite(score):
            found = shown(edges[name].get("score"))
            return None, [f"The score of {name} is {found}, not a finite number, so CMD and CPR are not measured."]
    return (scores if len(set(scores)) > 2 else None), []


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _has_like_layers(config: Config) -> bool:
    heads = [config.attention(site.layer) for site in sites(config, "z")]
    return not config.extras.ple_width and all(h.keys_from is None and h.kv_heads == config.kv_heads for h in heads)


def _group(config: Config) -> int:
    return config.n_heads // config.kv_heads


def _our_edge(edge: str, group: int) -> str:
    sender, reader = edge.split(ARROW)
    return f"{_our_name(sender, group)}{ARROW}{_our_name(reader, group)}"


@cache
def _our_name(name: str, group: int) -> str:
    if found := re.fullmatch(r"a(\d+)\.h(\d+)(?:<(.)>)?", name):
        layer, head, kind = found.groups()
        own = int(head) // group if kind in ("k", "v") else int(head)
        return f"L{layer}H{own}.{kind}" if kind else f"L{layer}H{own}"
    return {"input": "embed", "logits": "logits"}.get(name, f"L{name[1:]}.mlp")


def _their_names(name: str, group: int) -> Iterator[str]:
    if found := re.fullmatch(r"L(\d+)H(\d+)(?:\.(.))?", name):
        layer, head, kind = found.groups()
        size = group if kind in ("k", "v") else 1
        for own in range(int(head) * size, (int(head) + 1) * size):
            yield f"a{layer}.h{own}" + (f"<{kind}>" if kind else "")
    else:
        yield {"embed": "input", "logits": "logits"}.get(name, f"m{name[1:].removesuffix('.mlp')}")
