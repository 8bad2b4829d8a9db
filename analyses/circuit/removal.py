"""Each edge of a circuit is removed alone, with everything outside the circuit still ablated."""

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from analyses.circuit.faithfulness import CircuitEvaluator
from interp.results import verdicts

MOST_EDGES = 1000


def removals(tester: CircuitEvaluator, kept: Int[Tensor, " edge"], pairs: int) -> pd.DataFrame:
    """The faithfulness that is lost without each of the top edges, on so many of the pairs. The index is its number.

    An edge is `needed` if the loss is shown to be above zero, in the metric or in KL.
    """
    graph = tester.graph
    drawn = np.random.default_rng(tester.evaluator.seed).permutation(len(tester.clean))[:pairs]
    if len(drawn) < len(tester.clean):
        tester = tester.among(torch.from_numpy(np.sort(drawn)))
    whole = graph.mask(kept)
    removed = kept[:MOST_EDGES]
    masks = [whole, *(whole & ~graph.mask(number[None]) for number in removed)]
    measured = tester.measure(masks, ["circuit"] * len(masks), "Removing each edge")

    table = pd.DataFrame(index=removed.numpy())
    needed = np.zeros(len(removed), dtype=bool)
    for name, effects in (("removed", measured.effects), ("removed_kl", measured.of_kl)):
        losses = effects.take(np.arange(1, len(masks))).less(effects.take([0])).times(-1)
        table[name] = losses.mean
        table[f"{name}_low"], table[f"{name}_high"] = losses.bounds()
        needed |= verdicts.judge(losses, 2 * len(removed)).above()
    return table.assign(needed=needed)
