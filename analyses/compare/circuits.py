"""Circuits side by side: what they share, beside chance, and how well each does the others' tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import scipy  # loads a submodule on first use

from analyses.circuit.compute import prepare
from analyses.circuit.faithfulness import CircuitEvaluator
from analyses.compare.result import Comparison
from interp.data.batch import Batch
from interp.errors import InputError
from interp.measure.metrics import MetricSpec
from interp.models.graph import Graph
from interp.models.model import AnyModel
from interp.models.opening import open_model
from interp.report import figures
from interp.report.findings import joined
from interp.report.scores import CircuitScores
from interp.report.views import Table, View
from interp.report.words import counted, number, percent, with_interval
from interp.results import verdicts
from interp.results.circuit import Circuit, edge_names, on_graph, origin, to_mask
from interp.results.effects import Effects
from interp.results.intervals import ALPHA

_PAIRS_NAMED = 3
_EDGES_LISTED = 1000
_OVERLAP = (
    "Chance is how many would be shared if each circuit's were drawn at random from the model's. That is a low bar: "
    "most tasks use the same early MLPs. Jaccard is the shared over those in either. First in second is the share of "
    "the first circuit's that the second has too."
)
_ON_TASKS = (
    "Every edge outside a circuit carries the corrupt run's activation. Pairs that chose a circuit flatter it, so give "
    "others."
)


def compare_circuits(
    given: Mapping[str, Circuit | CircuitScores],
    model: AnyModel | None,
    data: Batch | Mapping[str, Batch] | None,
    metric: MetricSpec,
) -> Comparison:
    circuits = {name: each if isinstance(each, Circuit) else each.circuit for name, each in given.items()}
    graph = _graph(given, circuits, model)
    edges = {name: _edges(circuit, graph) for name, circuit in circuits.items()}
    tables = {"comparison": _membership(edges), "overlap": _overlap(edges, _totals(given, graph))}
    sentences = _overlap_sentences(tables["overlap"])
    views: list[View] = [Table("What the circuits share", tables["overlap"], _OVERLAP)]
    warnings = []
    if tables["overlap"].chance.isna().any():
        warnings.append("Chance depends on the size of the model, which these circuits do not know; pass model=.")

    if data is not None:
        if model is None:
            raise InputError("to measure circuits on data, compare needs the model too; pass model=")
        tasks = [_Task.of(name, model, batch, metric, circuits) for name, batch in _tasks(data).items()]
        table = tables["faithfulness"] = pd.concat([task.table for task in tasks], ignore_index=True)
        views.append(figures.bars("Faithfulness on each task", table, x="task", y="faithfulness", by="circuit"))
        views.append(Table("Each circuit on each task", table, _ON_TASKS))
        sentences += [task.sentence(len(tasks)) for task in tasks]
        warnings += [warning for task in tasks for warning in task.warnings]
    views.append(Table("Edges", tables["comparison"].head(_EDGES_LISTED), "Those that most circuits have come first."))
    summary = {"edges": {name: len(own) for name, own in edges.items()}}
    return Comparison("Circuits, side by side", joined(*sentences), views, warnings, summary, tables)


def _graph(given: Mapping[str, object], circuits: Mapping[str, Circuit], model: AnyModel | None) -> Graph | None:
    """None if the circuits are only names."""
    configs = [] if model is None else [open_model(model).config]
    configs += [config for circuit in circuits.values() if (config := origin(circuit).config)]
    graphs = [Graph(config) for config in configs]
    sizes = {len(graph) for graph in graphs} | {result.summary["graph_edges"] for result in _results(given)}
    if len(sizes) > 1 or any(graph.names != graphs[0].names for graph in graphs):
        raise InputError("these circuits are of models of different shapes, so their edges do not pair up")
    return graphs[0] if graphs else None


def _results(given: Mapping[str, object]) -> list[CircuitScores]:
    return [each for each in given.values() if isinstance(each, CircuitScores)]


def _edges(circuit: Circuit, graph: Graph | None) -> list[str]:
    """Those on a path to the logits, if the model is known."""
    if graph is None:
        if circuit.nodes:
            raise InputError("the edges of a circuit that names whole heads depend on the model; pass model=")
        return edge_names(circuit)
    connected = graph.connected(to_mask(on_graph(circuit, graph), graph))
    return [graph.names[number] for number in graph.numbers(connected).tolist()]


def _totals(given: Mapping[str, object], graph: Graph | None) -> dict[str, int | None]:
    if graph is not None:
        return {"edges": len(graph), "heads": len(Circuit(graph.senders).heads)}
    stored = [result.summary["graph_edges"] for result in _results(given)]
    return {"edges": stored[0] if stored else None, "heads": None}


def _membership(edges: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    every = pd.Series(list(dict.fromkeys(edge for own in edges.values() for edge in own)), dtype=object)
    inside = pd.DataFrame({f"in {name}": every.isin(own) for name, own in edges.items()})
    table = pd.concat([every.rename("component"), inside], axis=1)
    return table.iloc[np.argsort(-inside.sum(axis=1).to_numpy(), kind="stable")].reset_index(drop=True)


def _overlap(edges: Mapping[str, Sequence[str]], totals: Mapping[str, int | None]) -> pd.DataFrame:
    parts = {"edges": edges, "heads": {name: Circuit(own).heads for name, own in edges.items()}}
    pairs = list(combinations(edges, 2))
    rows = []
    for first, second in pairs:
        for kind, of in parts.items():
            shared = _shared(set(of[first]), set(of[second]), totals[kind], len(parts) * len(pairs))
            rows.append({"first": first, "second": second, "of": kind, **shared})
    return pd.DataFrame(rows)


def _shared(first: set[str], second: set[str], total: int | None, looked_at: int) -> dict[str, Any]:
    both = len(first & second)

    def share_of(whole: set[str]) -> float:
        return both / len(whole) if whole else np.nan

    chance = np.nan
    above_chance = None
    if total:
        chance = len(first) * len(second) / total
        above_chance = bool(scipy.stats.hypergeom.sf(both - 1, total, len(first), len(second)) < ALPHA / looked_at)
    return {
        "in_first": len(first),
        "in_second": len(second),
        "shared": both,
        "chance": chance,
        "above_chance": above_chance,
        "jaccard": share_of(first | second),
        "first_in_second": share_of(first),
        "second_in_first": share_of(second),
    }


def _overlap_sentences(overlap: pd.DataFrame) -> list[str]:
    sentences = []
    for row in overlap[overlap.of == "edges"].head(_PAIRS_NAMED).itertuples():
        text = f"{row.first} and {row.second} share {counted(row.shared, 'edge')}"
        if row.above_chance is not None:
            verdict = "more than" if row.above_chance else "not shown to be more than"
            text += f", which is {verdict} the {number(row.chance, 2)} that chance would give"
        sentences.append(f"{text}.")
        if row.shared:
            sentences.append(
                f"That is {percent(row.first_in_second)} of the {row.in_first:,} in {row.first}, and "
                f"{percent(row.second_in_first)} of the {row.in_second:,} in {row.second}."
            )
    return sentences


def _tasks(data: Batch | Mapping[str, Batch]) -> dict[str, Batch]:
    if not isinstance(data, Mapping):
        return {"these pairs": data}
    if not data:
        raise InputError("data is empty; give pairs, or pairs for each task by name")
    return {str(name): batch for name, batch in data.items()}


@dataclass(frozen=True, eq=False)
class _Task:
    """Every circuit, measured on one task's pairs."""

    name: str
    table: pd.DataFrame
    effects: Effects
    warnings: list[str]

    @classmethod
    def of(
        cls, name: str, model: AnyModel, data: Batch, metric: MetricSpec, circuits: Mapping[str, Circuit]
    ) -> "_Task":
        evaluator, graph = prepare(model, data, metric, 0, mib=False)
        tester = CircuitEvaluator.of(evaluator, graph)
        masks = [to_mask(on_graph(circuit, graph), graph) for circuit in circuits.values()]
        measured = tester.measure(masks, list(circuits))
        table = measured.table.rename(columns={"kind": "circuit"})
        table.insert(0, "task", name)
        table.insert(2, "metric", evaluator.metric.name)
        warnings = [f"On {name}: {text}" for text in [*evaluator.warnings(tester.clean), *tester.warnings]]
        return cls(name, table, measured.effects, warnings)

    def sentence(self, tasks: int) -> str:
        rows = self.table.head(2 * _PAIRS_NAMED).itertuples()
        each = ", ".join(f"{row.circuit} {with_interval(row.faithfulness, row.low, row.high)}" for row in rows)
        top = int(np.argmax(self.effects.mean))
        others = np.delete(np.arange(len(self.table)), top)
        behind = verdicts.judge(self.effects.take(others).less(self.effects.take([top])), tasks * len(others)).below()
        verdict = f"{self.table.circuit[top]} is highest" if behind.all() else "none is shown to be highest"
        return f"On {self.name}, the faithfulness is: {each}; {verdict}."
