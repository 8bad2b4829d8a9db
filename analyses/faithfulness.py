"""Faithfulness: (circuit - empty) / (full - empty), with every edge outside a circuit really ablated."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from analyses.evaluator import Evaluator
from interp.measure.edges import measure_masks
from interp.measure.effects import Effects
from interp.measure.metrics import ACCURACY
from interp.measure.sweep import sweep
from interp.models.graph import Graph, Mask

FRACTIONS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
"""Of the edges: where the MIB benchmark measures."""
_SIZES_A_ROUND, _ROUNDING = 7, 1e-5


@dataclass(frozen=True, eq=False)
class CircuitEvaluator:
    """Measures circuits on some pairs. Full and empty are the plain clean and corrupt runs."""

    evaluator: Evaluator
    graph: Graph
    clean: Tensor
    corrupt: Tensor
    doubts: list[str]

    @classmethod
    def of(cls, evaluator: Evaluator, graph: Graph) -> "CircuitEvaluator":
        plain = sweep(evaluator.backend, evaluator.batch, [], [evaluator.metric], corrupt=evaluator.batch.corrupted())
        return cls(
            evaluator, graph, plain.clean[0], plain.corrupt[0], evaluator.check_gap(plain.clean[0], plain.corrupt[0])
        )

    def measure(self, masks: Sequence[Mask], kinds: Sequence[str]) -> tuple[pd.DataFrame, Effects]:
        """`faithfulness` with its interval, the metric's `value` and, where there is one right answer, `accuracy`."""
        evaluator = self.evaluator
        metrics = [evaluator.metric, *([] if evaluator.batch.scale else [ACCURACY])]
        values = measure_masks(evaluator.backend, self.graph, evaluator.batch, masks, metrics, "Ablating the rest")
        effects = evaluator.effects(kinds, values[0] - self.corrupt, gaps=self.clean - self.corrupt)
        table = effects.table.rename(columns={"component": "kind", "effect": "faithfulness"})
        return table.assign(**dict(zip(("value", "accuracy"), values.mean(2).numpy(), strict=False))), effects

    def with_controls(self, *masks: Mask) -> tuple[pd.DataFrame, Effects]:
        """Each `circuit`, a `random` one with as many edges, and its `complement`."""
        graph, sizes = self.graph, [int(mask.sum()) for mask in masks]
        shuffled = torch.from_numpy(np.random.default_rng(self.evaluator.seed).permutation(len(graph)))
        every = [*masks, *(graph.mask(shuffled[:size]) for size in sizes), *(graph.full & ~mask for mask in masks)]
        table, effects = self.measure(every, [kind for kind in ("circuit", "random", "complement") for _ in masks])
        table.insert(1, "edges", sizes * 3)
        return table, effects

    def curve(self, ranked: Tensor, target: float) -> tuple[pd.DataFrame, int]:
        """The top edges at the standard sizes, and at more around the first that reaches the target; and that size."""
        table, _ = self.with_controls(
            *(self.graph.mask(ranked[:size]) for size in sorted({*standard_sizes(self.graph)}))
        )
        while True:
            own = table[table.kind == "circuit"]
            high = int(own.edges[(own.faithfulness >= target - _ROUNDING) | (own.edges == len(ranked))].min())
            low = int(np.r_[0, own.edges[own.edges < high]].max())
            sizes = sorted({int(size) for size in np.linspace(low, high, _SIZES_A_ROUND + 2)} - {low, high})
            if not sizes:
                return table.sort_values(["kind", "edges"], ignore_index=True), high
            more, _ = self.measure([self.graph.mask(ranked[:size]) for size in sizes], ["circuit"] * len(sizes))
            table = pd.concat([table, more.assign(edges=sizes)])


def standard_sizes(graph: Graph) -> list[int]:
    return [int(fraction * len(graph)) for fraction in FRACTIONS]


def cmd(curve: pd.DataFrame, graph: Graph, kind: str = "circuit") -> float:
    """The area between the curve and 1, over the fraction of edges on a linear axis."""
    values = curve[curve.kind == kind].set_index("edges").faithfulness[standard_sizes(graph)]
    distances = np.abs(1 - values.to_numpy())
    return float(np.diff(FRACTIONS) @ (distances[1:] + distances[:-1]) / 2)
