"""What the answer keeps without a graph's supporting neurons, and without as many others."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from torch import Tensor

from analyses.common.evaluator import Evaluator
from interp.edits.edit import BoundEdit
from interp.edits.operations import Zero
from interp.measure.metrics import LOGPROB
from interp.measure.neuron_edges import Neuron
from interp.measure.sweep import Trial, sweep
from interp.models.sites import Component, Site

DRAWS = 5
_ACTIVE = 0.1
"""A neuron is active if it is in this share of its layer's, by the size of their activations at that position."""


def removal_table(
    evaluator: Evaluator, supporting: Sequence[Neuron], in_graph: Sequence[Neuron], activations: Mapping[Site, Tensor]
) -> pd.DataFrame:
    """A row for the unedited model, one for the supporting neurons, and one for each random draw."""
    generator = np.random.default_rng(evaluator.seed)
    groups = [supporting, *(_random_like(supporting, in_graph, activations, generator) for _ in range(DRAWS))]
    metrics = list(dict.fromkeys([LOGPROB, evaluator.metric]))
    measured = sweep(evaluator.backend, evaluator.batch, [_zeroed(group) for group in groups], metrics)
    values = np.concatenate([measured.clean.numpy(), measured.edited[:, :, 0].numpy()], 1)
    logprobs = values[0]
    return pd.DataFrame(
        {
            "removed": ["nothing", "supporting", *["random"] * DRAWS],
            "neurons": [0, *map(len, groups)],
            "probability": np.exp(logprobs),
            "kept": np.exp(logprobs - logprobs[0]),
            **{metric.name: row for metric, row in zip(metrics, values, strict=True)},
        }
    )


def _random_like(
    supporting: Sequence[Neuron],
    in_graph: Sequence[Neuron],
    activations: Mapping[Site, Tensor],
    generator: np.random.Generator,
) -> list[Neuron]:
    """As many active neurons outside the graph, at each layer and position. A narrow MLP may have too few."""
    drawn = []
    for (site, position), count in Counter((neuron.site, neuron.position) for neuron in supporting).items():
        sizes = activations[site][position].abs().numpy()
        sizes[[neuron.index for neuron in in_graph if (neuron.site, neuron.position) == (site, position)]] = 0
        active_count = min(max(round(_ACTIVE * len(sizes)), 2 * count), np.count_nonzero(sizes))
        active = np.argsort(-sizes, kind="stable")[:active_count]
        indices = generator.choice(active, min(count, len(active)), replace=False)
        drawn += [Neuron(site, int(index), position) for index in indices]
    return drawn


def _zeroed(neurons: Sequence[Neuron]) -> Trial:
    by_position = defaultdict(list)
    for neuron in neurons:
        by_position[neuron.position].append(Component(neuron.site, neuron=neuron.index))
    return [BoundEdit(tuple(parts), Zero(), (position,)) for position, parts in by_position.items()]
