"""A circuit as users write and keep it: names of heads, MLPs and edges."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from interp.errors import InputError, require_choice, shown
from interp.files import json_bytes
from interp.ledger import as_path, save_file
from interp.models.graph import ARROW, Graph, Mask
from interp.textfiles import read_text

FORMAT = 1


@dataclass(frozen=True, init=False)
class Circuit:
    """`Circuit(["L9H6", "L9H9"])` or `Circuit(["embed->L0H1.v", "L0H1->logits"])`.

    Heads stand for every edge among them, the embeddings, the logits and the MLPs: all MLPs, unless some are named.
    An edge into a head with no `.q`, `.k` or `.v` stands for all three.
    """

    nodes: tuple[str, ...]
    edges: tuple[str, ...]

    def __init__(self, names: str | Iterable[str]) -> None:
        given = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        if odd := [name for name in given if not isinstance(name, str)]:
            raise InputError(f'a circuit is a list of names such as "L9H6" or "L9H6->logits", not {shown(odd[0])}')
        text = re.sub(r"\s*(->|\u2192)\s*", ARROW, ",".join(given))
        found = dict.fromkeys(re.findall(r"[^\s,+]+", text))
        object.__setattr__(self, "nodes", tuple(name for name in found if ARROW not in name))
        object.__setattr__(self, "edges", tuple(name for name in found if ARROW in name))

    @property
    def heads(self) -> list[str]:
        """Those that are named, or that send an edge, as names that any analysis accepts."""
        senders = [*self.nodes, *(edge.partition(ARROW)[0] for edge in self.edges)]
        return [name for name in dict.fromkeys(senders) if re.search(r"h\d+$", name, re.IGNORECASE)]

    def save(self, path: str | os.PathLike[str]) -> None:
        """A file that is there is replaced only if it is a circuit, as Headwise wrote it."""
        save_file(path, to_bytes(self), _is_saved_circuit)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Circuit":
        """A JSON list of names, or an object with such lists under `heads`, `nodes` or `edges`."""
        text = read_text(as_path("path", path))
        try:
            record = json.loads(text)
            parts = (
                {key.lower(): value for key, value in record.items()} if isinstance(record, dict) else {"nodes": record}
            )
            if (version := parts.pop("format", FORMAT)) != FORMAT:
                raise InputError(f"it has format {version}, but this Headwise reads format {FORMAT}")
            for key, names in parts.items():
                require_choice("key", key, ("heads", "nodes", "edges"))
                if not isinstance(names, list):
                    raise InputError(f"{key} must be a list of names")
            return cls(name for names in parts.values() for name in names)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not a circuit: {error}") from error


def to_bytes(circuit: Circuit) -> bytes:
    return json_bytes({"format": FORMAT, "nodes": circuit.nodes, "edges": circuit.edges})


def _is_saved_circuit(path: Path) -> bool:
    try:
        return to_bytes(Circuit.load(path)) == path.read_bytes()
    except InputError:
        return False


def to_mask(circuit: Circuit, graph: Graph) -> Mask:
    senders = {name.lower(): index for index, name in enumerate(graph.senders)}
    readers = {name: graph.inputs[index].nonzero()[:, 0].tolist() for name, index in senders.items()}
    readers |= {name.lower(): [index] for index, name in enumerate(graph.readers)}
    mask, example = torch.zeros_like(graph.full), f"{graph.names[len(graph) // 2]} or {graph.names[-1]}"
    for edge in circuit.edges:
        sender, _, reader = edge.lower().partition(ARROW)
        rows = [row for row in readers.get(reader, []) if sender in senders and graph.full[row, senders[sender]]]
        if not rows:
            raise InputError(f"this model has no edge {edge!r}; edges run forward, like {example}")
        mask[rows, senders[sender]] = True
    if not circuit.nodes:
        return mask
    named = {name.lower() for name in circuit.nodes} - {"logits"}
    if unknown := [name for name in circuit.nodes if name.lower() in named - senders.keys()]:
        raise InputError(
            f"this model has no head or MLP {unknown[0]!r}; it has {graph.senders[1]} to {graph.senders[-1]}"
        )
    always = ("embed",) if any(name.endswith("mlp") for name in named) else ("embed", "mlp")
    inside = torch.tensor([name in named or name.endswith(always) for name in senders])
    reading = graph.inputs[inside].any(0)
    reading[-1] = True
    return mask | (graph.full & reading[:, None] & inside)
