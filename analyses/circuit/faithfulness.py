"""Faithfulness: (circuit - empty) / (full - empty), with every edge outside a circuit really ablated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from analyses.common.evaluator import Evaluator
from interp.measure.edges import EdgePatcher
from interp.measure.metrics import ACCURACY
from interp.measure.sweep import sweep
from interp.models.graph import Graph, Mask
from interp.results.effects import Effects

FRACTIONS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
"""Of the edges: where the MIB benchmark measures."""
ROUNDING = 1e-5
_SIZES_A_ROUND = 7
_STANDARD_SIZES_A_ROUND = 5


@dataclass(frozen=True, eq=False)
class CircuitEvaluator:
    """Measures circuits on some pairs. Full and empty are the plain clean and corrupt runs."""

    evaluator: Evaluator
    graph: Graph
    clean: Tensor
    corrupt: Tensor
    warnings: list[str]
    patcher: EdgePatcher

    @classmethod
    def of(cls, evaluator: Evaluator, graph: Graph) -> "CircuitEvaluator":
        plain = sweep(evaluator.backend, evaluator.batch, [], [evaluator.metric], corrupt=evaluator.batch.corrupted())
        clean = plain.clean[0]
        corrupt = plain.corrupt[0]
        metrics = [evaluator.metric]
        if not evaluator.batch.scale:
            metrics.append(ACCURACY)
        patcher = EdgePatcher(evaluator.backend, graph, evaluator.batch, metrics)
        return cls(evaluator, graph, clean, corrupt, evaluator.check_gap(clean, corrupt), patcher)

    def measure(self, masks: Sequence[Mask], kinds: Sequence[str]) -> tuple[pd.DataFrame, Effects]:
        """`faithfulness` with its interval, the metric's `value` and, where there is one right answer, `accuracy`."""
        values = self.patcher.measure(masks, "Ablating the rest")
        effects = self.evaluator.effects(kinds, values[0] - self.corrupt, gaps=self.clean - self.corrupt)
        table = effects.table.rename(columns={"component": "kind", "effect": "faithfulness"})
        means = values.mean(2).numpy()
        table["value"] = means[0]
        if len(means) > 1:
            table["accuracy"] = means[1]
        return table, effects

    def with_controls(self, masks: Sequence[Mask], **others: Sequence[Mask]) -> tuple[pd.DataFrame, Effects]:
        """Each `circuit`, a `random` one with as many edges, and its `complement`; and `others` of the same sizes."""
        graph = self.graph
        sizes = [int(mask.sum()) for mask in masks]
        shuffled = torch.from_numpy(np.random.default_rng(self.evaluator.seed).permutation(len(graph)))
        random = [graph.mask(shuffled[:size]) for size in sizes]
        rest = [graph.full & ~mask for mask in masks]
        return self._of_sizes(sizes, {"circuit": masks, "random": random, "complement": rest, **others})

    def mib_curves(self, scores: np.ndarray) -> pd.DataFrame:
        """At the standard sizes alone, the top edges by absolute score as `circuit`, and by score as `signed`."""
        kinds = {"circuit": self._tops(descending(np.abs(scores))), "signed": self._tops(descending(scores))}
        return self._of_sizes(self._distinct_sizes(), kinds)[0]

    def lead_of_negative_edges(self, scores: np.ndarray) -> Effects:
        """How much more faithful the edges with negative scores are together than those with positive ones."""
        masks = [self.graph.mask(torch.from_numpy(np.flatnonzero(chosen))) for chosen in (scores < 0, scores > 0)]
        effects = self.measure(masks, ["negative", "positive"])[1]
        return effects.take([0]).less(effects.take([1]))

    def curve(self, ranked: Tensor, signed: Tensor, size: int) -> pd.DataFrame:
        """The top edges, with their controls, at the standard sizes; and alone at `size`.

        The top edges of `signed` are measured at the standard sizes, in the same runs.
        """
        table, _ = self.with_controls(self._tops(ranked), signed=self._tops(signed))
        if size not in standard_sizes(self.graph):
            table = pd.concat([table, self._top_edges(ranked, [size])])
        return table.sort_values(["kind", "edges"], ignore_index=True)

    def search(self, ranked: Tensor, target: float) -> tuple[pd.DataFrame, int]:
        """The sizes that were tried, and the fewest top edges among them that reach the target.

        Standard sizes are tried from the smallest up, and then ever closer ones below the first that reaches it.
        """
        untried = self._distinct_sizes()
        sizes = untried[:_STANDARD_SIZES_A_ROUND]
        tried = []
        while sizes:
            tried.append(self._top_edges(ranked, sizes))
            table = pd.concat(tried).sort_values("edges", ignore_index=True)
            reaching = table.edges[(table.faithfulness >= target - ROUNDING) | (table.edges == len(ranked))]
            if reaching.empty:
                untried = untried[_STANDARD_SIZES_A_ROUND:]
                sizes = untried[:_STANDARD_SIZES_A_ROUND]
                continue
            high = int(reaching.min())
            low = int(max(table.edges[table.edges < high], default=0))
            sizes = sorted({int(size) for size in np.linspace(low, high, _SIZES_A_ROUND + 2)} - {low, high})
        return table.drop(columns="kind"), high

    def _distinct_sizes(self) -> list[int]:
        return sorted(set(standard_sizes(self.graph)))

    def _top_edges(self, ranked: Tensor, sizes: list[int]) -> pd.DataFrame:
        return self._of_sizes(sizes, {"circuit": [self.graph.mask(ranked[:size]) for size in sizes]})[0]

    def _tops(self, ranked: Tensor) -> list[Mask]:
        return [self.graph.mask(ranked[:size]) for size in self._distinct_sizes()]

    def _of_sizes(self, sizes: list[int], kinds: Mapping[str, Sequence[Mask]]) -> tuple[pd.DataFrame, Effects]:
        every = [mask for masks in kinds.values() for mask in masks]
        table, effects = self.measure(every, [kind for kind in kinds for _ in sizes])
        table.insert(1, "edges", sizes * len(kinds))
        return table, effects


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
    return pd.concat(parts, ignore_index=True)[["ranking", "fraction", "edges", "faithfulness", "low", "high"]]


def _standard(curve: pd.DataFrame, graph: Graph, kind: str) -> pd.DataFrame:
    return curve[curve.kind == kind].set_index("edges").loc[standard_sizes(graph)].reset_index()


def _area(values: np.ndarray) -> float:
    return float(np.diff(FRACTIONS) @ (values[1:] + values[:-1]) / 2)
