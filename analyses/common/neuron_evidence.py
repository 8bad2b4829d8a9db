"""What a neuron responds to, and which tokens it writes towards."""

from collections.abc import Sequence

import pandas as pd
import torch
from torch import Tensor

from analyses.common.evaluator import Evaluator
from analyses.common.unit_evidence import SHOWN, Units, unit_tables
from interp.edits.positions import Indices
from interp.measure.decomposition import Readout
from interp.measure.notes import NeuronActivations
from interp.models.sites import Component, Site, is_neuron, parse
from interp.report.left_out import evidence
from interp.results.rows import by_size


@evidence("the top examples and promoted tokens", {})
def neuron_tables(
    evaluator: Evaluator, table: pd.DataFrame, positions: Indices, noted: NeuronActivations
) -> dict[str, pd.DataFrame]:
    """`top-examples` and `promoted`, for the neurons with the largest effects, if the table has any."""
    if not (names := [name for name in dict.fromkeys(by_size(table).component) if is_neuron(name)]):
        return {}
    neurons = parse(names[:SHOWN], evaluator.config)

    def at(site: Site) -> Units:
        indices = [part.neuron or 0 for part in neurons if part.site == site]

        def written(readout: Readout) -> Tensor:
            return readout.written(site, indices)

        return Units(site, [str(p) for p in neurons if p.site == site], lambda x: x[:, :, indices], written)

    groups = [at(site) for site in dict.fromkeys(part.site for part in neurons)]
    seen = None
    if chunks := noted.chunks(neurons, len(evaluator.batch)):
        seen = [
            (rows, feed, group, torch.stack([found[part] for part in neurons if part.site == group.site], 2))
            for rows, feed, found in chunks
            for group in groups
        ]
    return unit_tables(evaluator, groups, list(map(str, neurons)), positions, seen)


def neurons_to_note(evaluator: Evaluator, parts: Sequence[Component]) -> NeuronActivations:
    """For a sweep to fill. After a screen of whole layers, one more pass is a small share of the call."""
    batch = evaluator.batch
    return NeuronActivations.of(parts, batch.inputs.numel() + batch.answers.numel())
