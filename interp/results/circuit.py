"""A circuit as users write and keep it: names of heads, MLPs and edges."""

import gzip
import json
import operator
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch

from interp.errors import InputError, require_choice, shown
from interp.files import json_bytes
from interp.ledger import as_path, save_file
from interp.models.config import Config
from interp.models.graph import ARROW, Graph, Mask
from interp.models.model import AnyModel
from interp.models.opening import open_model
from interp.results import mib
from interp.textfiles import read_text

FORMAT = 1
_NAMES_SHOWN = 4
_HEAD = re.compile(r"h\d+$", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Origin:
    """What is known of a circuit beside its names. MIB's format holds it, and ours does not."""

    config: Config | None = None
    """Of the model that it was found or checked in."""
    scores: np.ndarray | None = None
    """For each edge of that model."""
    file: mib.MibGraph | None = None


@dataclass(frozen=True, init=False, repr=False)
class Circuit:
    """`Circuit(["L9H6", "L9H9"])` or `Circuit(["embed->L0H1.v", "L0H1->logits"])`.

    Heads stand for every edge among them, the embeddings, the logits and the MLPs: all MLPs, unless some are named.
    An edge into a head with no `.q`, `.k` or `.v` stands for all three.

    `len(circuit)` counts its edges, and `&`, `|` and `-` combine those of two circuits. Two lists of heads combine as
    heads.
    """

    nodes: tuple[str, ...]
    edges: tuple[str, ...]
    _origin: Origin = field(default=Origin(), compare=False, repr=False)

    def __init__(self, names: str | Iterable[str]) -> None:
        given = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        for name in given:
            if not isinstance(name, str):
                raise InputError(f'a circuit is a list of names such as "L9H6" or "L9H6->logits", not {shown(name)}')
        text = re.sub(r"\s*(->|\u2192)\s*", ARROW, ",".join(given))
        found = dict.fromkeys(re.findall(r"[^\s,+]+", text))
        object.__setattr__(self, "nodes", tuple(name for name in found if ARROW not in name))
        object.__setattr__(self, "edges", tuple(name for name in found if ARROW in name))

    @property
    def heads(self) -> list[str]:
        """Those that are named, or that send an edge, as names that any analysis accepts."""
        senders = [*self.nodes, *(edge.partition(ARROW)[0] for edge in self.edges)]
        return [name for name in dict.fromkeys(senders) if _HEAD.search(name)]

    def __len__(self) -> int:
        return len(edge_names(self))

    def __bool__(self) -> bool:
        return bool(self.nodes or self.edges)

    def __iter__(self) -> Iterator[str]:
        return iter(edge_names(self))

    def __and__(self, other: "Circuit") -> "Circuit":
        return _combined(self, other, operator.and_)

    def __or__(self, other: "Circuit") -> "Circuit":
        return _combined(self, other, operator.or_)

    def __sub__(self, other: "Circuit") -> "Circuit":
        return _combined(self, other, operator.sub)

    def __repr__(self) -> str:
        names = [*self.nodes, *self.edges]
        if len(names) <= _NAMES_SHOWN:
            return f"Circuit({names})"
        counts = {"nodes named": len(self.nodes), "edges": len(self.edges), "heads": len(self.heads)}
        size = ", ".join(f"{what}: {count:,}" for what, count in counts.items() if count)
        return f"<Circuit ({size}) {', '.join(names[:_NAMES_SHOWN])}, ...>"

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        format: Literal["headwise", "mib"] = "headwise",
        model: AnyModel | None = None,
    ) -> None:
        """Gzipped if named `.gz`. A file that is there is replaced only if it is a circuit, as Headwise wrote it.

        `format="mib"` lists all of a model's edges, so a circuit that is only a list of names needs its `model`.
        """
        require_choice("format", format, ("headwise", "mib"))
        file = as_path("path", path)
        circuit = self
        if model is not None:
            circuit = on_graph(self, Graph(open_model(model).config))
        if format == "mib":
            content, messages = to_mib(circuit)
        else:
            content = to_bytes(circuit)
            messages = _naming_warnings(circuit)
        if file.suffix.lower() == ".gz":
            content = gzip.compress(content, mtime=0)
        save_file(file, content)
        for message in messages:
            warnings.warn(message, stacklevel=2)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Circuit":
        """A JSON list of names, an object with such lists under `heads`, `nodes` or `edges`, or a graph of MIB's."""
        text = read_text(as_path("path", path))
        try:
            return _parse(text)
        except json.JSONDecodeError as error:
            if not text.strip():
                raise InputError(f"{path} is not a circuit: it is empty") from error
            cause = f"it is not plain JSON, which has no comments, code fences or trailing commas ({error})"
            raise InputError(f"{path} is not a circuit: {cause}") from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not a circuit: {error}") from error


def edge_names(circuit: Circuit, config: Config | None = None) -> list[str]:
    """Each edge once, in the circuit's own order where it lists them. `config` is of its model, if it knows none."""
    config = origin(circuit).config or config
    stands_for_more = circuit.nodes or any(_HEAD.search(edge) for edge in circuit.edges)
    if config is None and stands_for_more:
        raise InputError(
            "which edges this circuit has depends on the model, since it names whole heads; "
            "check_circuit(model, data, circuit).circuit knows them"
        )
    if config is None:
        return list(dict.fromkeys(map(_spelt_as_in_graphs, circuit.edges)))
    graph = Graph(config)
    circuit = on_graph(circuit, graph)
    names = dict.fromkeys(graph.names[number] for number in graph.numbers(to_mask(circuit, graph)).tolist())
    listed = [name for name in map(_spelt_as_in_graphs, circuit.edges) if name in names]
    return list(dict.fromkeys(listed) | names)


def _spelt_as_in_graphs(name: str) -> str:
    return re.sub(r"[lh](?=\d)", lambda letter: letter[0].upper(), name.lower())


def _combined(first: Circuit, second: Circuit, combine: Callable[[set[str], set[str]], set[str]]) -> Circuit:
    if not isinstance(second, Circuit):
        raise InputError(f"a circuit combines only with another Circuit, not {shown(second)}")
    configs = [config for each in (first, second) if (config := origin(each).config)]
    if len(configs) == 2 and Graph(configs[0]).names != Graph(configs[1]).names:
        raise InputError("these circuits are of models of different shapes, so their edges do not pair up")
    config = configs[0] if configs else None
    if first.edges or second.edges:
        own, theirs = (edge_names(each, config) for each in (first, second))
    else:
        own, theirs = ([_spelt_as_in_graphs(name) for name in each.nodes] for each in (first, second))
    kept = combine(set(own), set(theirs))
    return with_origin([name for name in [*own, *theirs] if name in kept], config=config)


def _parse(text: str) -> Circuit:
    record = json.loads(text)
    if not isinstance(record, dict):
        record = {"nodes": record}
    parts = {key.lower(): value for key, value in record.items()}
    if "cfg" in parts or isinstance(parts.get("edges"), dict):
        file = mib.read(parts, text)
        return with_origin(file.edges(), file=file)
    version = parts.pop("format", FORMAT)
    if isinstance(version, bool) or not isinstance(version, int | float):
        raise InputError(f"its format must be the number {FORMAT}, without quotes, not {json.dumps(version)[:40]}")
    if version != FORMAT:
        raise InputError(f"it has format {version}, but this Headwise reads format {FORMAT}")
    for key, names in parts.items():
        require_choice("key", key, ("heads", "nodes", "edges"))
        if not isinstance(names, list):
            raise InputError(f"{key} must be a list of names")
    return Circuit(name for names in parts.values() for name in names)


def with_origin(names: Iterable[str], **known: Any) -> Circuit:
    circuit = Circuit(names)
    object.__setattr__(circuit, "_origin", Origin(**known))
    return circuit


def origin(circuit: Circuit) -> Origin:
    return circuit._origin


def on_graph(circuit: Circuit, graph: Graph) -> Circuit:
    """The circuit in this model's own names, which those of a MIB file need not be."""
    known = origin(circuit)
    config = graph.config
    if known.config == config:
        return circuit
    if known.file:
        return with_origin(known.file.edges(config), config=config, scores=known.file.scores_on(graph), file=known.file)
    to_mask(circuit, graph)  # refuses a name that the model lacks
    return with_origin([*circuit.nodes, *circuit.edges], config=config)


def to_mib(circuit: Circuit) -> tuple[bytes, list[str]]:
    """The file, and warnings of what it cannot hold exactly. One that was read is written as it was."""
    known = origin(circuit)
    if known.file:
        return known.file.text.encode(), []
    if known.config is None:
        raise InputError("MIB's format lists every edge of a model, and this circuit has only its names; pass model=")
    graph = Graph(known.config)
    messages = [] if known.scores is None else mib.grouping_warnings(known.config, saving=True)
    return mib.to_bytes(graph, to_mask(circuit, graph), known.scores), messages


def _naming_warnings(circuit: Circuit) -> list[str]:
    known = origin(circuit)
    if known.config or not known.file or not known.file.may_be_misread():
        return []
    return [
        "MIB numbers keys and values by query head, and Headwise by key/value head. If the model has grouped-query "
        "attention, the saved names mean other edges; pass model= to have them converted."
    ]


def to_bytes(circuit: Circuit) -> bytes:
    return json_bytes({"format": FORMAT, "nodes": circuit.nodes, "edges": circuit.edges})


def to_mask(circuit: Circuit, graph: Graph) -> Mask:
    if origin(circuit).file:
        circuit = on_graph(circuit, graph)
    mask = _named_edges(circuit.edges, graph)
    if circuit.nodes:
        mask |= _edges_among(circuit.nodes, graph)
    return mask


def _named_edges(edges: Iterable[str], graph: Graph) -> Mask:
    senders = {name.lower(): index for index, name in enumerate(graph.senders)}
    readers = {name: graph.inputs[index].nonzero()[:, 0].tolist() for name, index in senders.items()}
    readers |= {name.lower(): [index] for index, name in enumerate(graph.readers)}
    mask = torch.zeros_like(graph.full)
    for edge in edges:
        sender, _, reader = edge.lower().partition(ARROW)
        rows = [row for row in readers.get(reader, []) if sender in senders and graph.full[row, senders[sender]]]
        if not rows:
            examples = f"{graph.names[len(graph) // 2]} or {graph.names[-1]}"
            raise InputError(f"this model has no edge {edge!r}; edges run forward, like {examples}")
        mask[rows, senders[sender]] = True
    return mask


def _edges_among(nodes: Sequence[str], graph: Graph) -> Mask:
    """Among these nodes, the embeddings, the logits and, unless some are named, all MLPs."""
    senders = [name.lower() for name in graph.senders]
    for name in nodes:
        if name.lower() not in (*senders, "logits"):
            raise InputError(
                f"this model has no head or MLP {name!r}; it has {graph.senders[1]} to {graph.senders[-1]}"
            )
    named = {name.lower() for name in nodes}
    names_an_mlp = any(name.endswith("mlp") for name in named)
    always_inside = ("embed", "ple") if names_an_mlp else ("embed", "ple", "mlp")
    inside = torch.tensor([name in named or name.endswith(always_inside) for name in senders])
    reading = graph.inputs[inside].any(0)
    reading[-1] = True  # the logits
    return graph.full & reading[:, None] & inside
