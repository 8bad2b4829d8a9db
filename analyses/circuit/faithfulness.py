"""Faithfulness: (circuit - empty) / (full - empty), with every edge outside a circuit really ablated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from analyses.common.evaluator import Evaluator
from interp.measure.edges import EdgePatcher
from interp.measure.metrics import ACCURACY, KL
from interp.measure.sweep import sweep
from interp.models.graph import Graph, Mask
from interp.results.effects import Effects

FRACTIONS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
"""Of the edges: where the MIB benchmark measures."""
ROUNDING = 1e-5


@dataclass(frozen=True, eq=False)
class Measured:
    """The faithfulness of some circuits, in the metric and in KL."""

    table: pd.DataFrame
    """Each with its interval; the metric's `value`, the `kl` in nats and, with one right answer, the `accuracy`."""
    effects: Effects
    of_kl: Effects


@dataclass(frozen=True, eq=False)
class CircuitEvaluator:
    """Measures circuits on some pairs. Full and empty are the plain clean and corrupt runs."""

    evaluator: Evaluator
    graph: Graph
    clean: Tensor
    corrupt: Tensor
    corrupt_kl: Tensor
    warnings: list[str]
    patcher: EdgePatcher

    @classmethod
    def of(cls, evaluator: Evaluator, graph: Graph) -> "CircuitEvaluator":
        metrics = [evaluator.metric, KL]
        plain = sweep(evaluator.backend, evaluator.batch, [], metrics, corrupt=evaluator.batch.corrupted())
        clean = plain.clean[0]
        corrupt, corrupt_kl = plain.corrupt
        if not evaluator.batch.scale:
            metrics.append(ACCURACY)
        patcher = EdgePatcher(evaluator.backend, graph, evaluator.batch, metrics)
        return cls(evaluator, graph, clean, corrupt, corrupt_kl, evaluator.check_gap(clean, corrupt), patcher)

    def among(self, rows: Tensor) -> "CircuitEvaluator":
        evaluator = replace(self.evaluator, batch=self.evaluator.batch[rows])
        patcher = EdgePatcher(evaluator.backend, self.graph, evaluator.batch, self.patcher.metrics)
        plain = self.clean[rows], self.corrupt[rows], self.corrupt_kl[rows]
        return CircuitEvaluator(evaluator, self.graph, *plain, self.warnings, patcher)

    def measure(self, masks: Sequence[Mask], kinds: Sequence[str], title: str = "Ablating the rest") -> Measured:
        values = self.patcher.measure(masks, title)
        effects = self.evaluator.effects(kinds, values[0] - self.corrupt, gaps=self.clean - self.corrupt)
        unit = self.corrupt_kl.mean()  # a small gap in KL is as real as a large one
        of_kl = self.evaluator.effects(kinds, (self.corrupt_kl - values[1]) / unit, gaps=self.corrupt_kl / unit)
        table = effects.table.rename(columns={"component": "kind", "effect": "faithfulness"})
        means = values.mean(2).numpy()
        table["value"] = means[0]
        if len(means) > 2:
            table["accuracy"] = means[2]
        table["kl"] = means[1]
        table["kl_faithfulness"] = of_kl.mean
        table["kl_low"], table["kl_high"] = of_kl.bounds()
        return Measured(table, effects, of_kl)

    def with_controls(self, masks: Sequence[Mask], **others: Sequence[Mask]) -> Measured:
        """Each `circuit`, a `random` one with as many edges, and its `complement`; and `others` of the same sizes."""
        graph = self.graph
        shuffled = torch.from_numpy(np.random.default_rng(self.evaluator.seed).permutation(len(graph)))
        random = [graph.mask(shuffled[: int(mask.sum())]) for mask in masks]
        rest = [graph.full & ~mask for mask in masks]
        return self._beside_circuits({"circuit": masks, "random": random, "complement": rest, **others})

    def mib_curves(self, scores: np.ndarray) -> pd.DataFrame:
        """At the standard sizes alone, the top edges by absolute score as `circuit`, and by score as `signed`."""
        kinds = {"circuit": self._tops(descending(np.abs(scores))), "signed": self._tops(descending(scores))}
        return self._beside_circuits(kinds).table

    def lead_of_negative_edges(self, scores: np.ndarray) -> Effects:
        """How much more faithful the edges with negative scores are together than those with positive ones."""
        masks = [self.graph.mask(torch.from_numpy(np.flatnonzero(chosen))) for chosen in (scores < 0, scores > 0)]
        effects = self.measure(masks, ["negative", "positive"]).effects
        return effects.take([0]).less(effects.take([1]))

    def curve(self, ranked: Tensor, signed: Tensor, size: int) -> pd.DataFrame:
        """The top edges, with their controls, at the standard sizes; and alone at `size`.

        The top edges of `signed` are measured at the standard sizes, in the same runs.
        """
        table = self.with_controls(self._tops(ranked), signed=self._tops(signed)).table
        if size not in standard_sizes(self.graph):
            table = pd.concat([table, self.top_edges(ranked, [size]).table])
        return table.sort_values(["kind", "top_edges"], ignore_index=True)

    def top_edges(self, ranked: Tensor, sizes: Sequence[int]) -> Measured:
        return self._beside_circuits({"circuit": [self.graph.mask(ranked[:size]) for size in sizes]})

    def _tops(self, ranked: Tensor) -> list[Mask]:
        return [self.graph.mask(ranked[:size]) for size in sorted(set(standard_sizes(self.graph)))]

    def _beside_circuits(self, kinds: Mapping[str, Sequence[Mask]]) -> Measured:
        """A control's row has the size of its circuit: the `edges` on a path to the logits, out of the `top_edges`."""
        circuits = kinds["circuit"]
        every = [mask for masks in kinds.values() for mask in masks]
        measured = self.measure(every, [kind for kind in kinds for _ in circuits])
        counted = [mask for kind, masks in kinds.items() for mask in (masks if kind == "signed" else circuits)]
        measured.table.insert(1, "edges", [int(self.graph.connected(mask).sum()) for mask in counted])
        measured.table.insert(2, "top_edges", [int(mask.sum()) for mask in counted])
        return measured


def descending(scores: np.ndarray) -> Tensor:
    """The edges' numbers from the highest score to the lowest. Ties keep the order of the graph."""
    return torch.from_numpy(np.argsort(-scores, kind="stable"))


def splits_a_tie(scores: np.ndarray, graph: Graph) -> bool:
    """Whether the scores leave open which edges are the top ones at some standard size."""
    sizes = [size for size in standard_sizes(graph)[:-1] if size]
    for values in (scores, np.abs(scores)):
        ordered = np.sort(values)[::-1]
        if any(ordered[size - 1] == ordered[size] for size in sizes):
            return True
    return False


def standard_sizes(graph: Graph) -> list[int]:
    return [int(fraction * len(graph)) for fraction in FRACTIONS]


def cmd(curve: pd.DataFrame, graph: Graph, kind: str = "circuit") -> float:
    """The area between the curve and 1, over the fraction of edges on a linear axis."""
    return _area(np.abs(1 - _standard(curve, graph, kind).faithfulness.to_numpy()))


def cpr(curve: pd.DataFrame, graph: Graph, kind: str = "signed") -> float:
    """The area under the curve itself. MIB ranks edges for it by signed score, so that harmful ones come last."""
    return _area(_standard(curve, graph, kind).faithfulness.to_numpy())


def area_points(curve: pd.DataFrame, graph: Graph) -> pd.DataFrame:
    """The points that CMD and CPR are areas over."""
    rankings = {"absolute": "circuit", "signed": "signed"}
    parts = [_standard(curve, graph, kind).assign(ranking=name, fraction=FRACTIONS) for name, kind in rankings.items()]
    columns = ["ranking", "fraction", "top_edges", "edges", "faithfulness", "low", "high"]
    return pd.concat(parts, ignore_index=True)[columns]


def _standard(curve: pd.DataFrame, graph: Graph, kind: str) -> pd.DataFrame:
    return curve[curve.kind == kind].set_index("top_edges").loc[standard_sizes(graph)].reset_index()


def _area(values: np.ndarray) -> float:
    return float(np.diff(FRACTIONS) @ (values[1:] + values[:-1]) / 2)
