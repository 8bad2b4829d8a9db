"""A model has too many neurons to edit each in turn, so the names of whole layers of them ask for a screen."""

import pandas as pd

from analyses.common.evaluator import Evaluator
from interp.data.batch import Batch
from interp.edits.edit import BoundEdit
from interp.edits.positions import Indices
from interp.errors import InputError
from interp.measure.candidates import Neurons
from interp.measure.screening import Screened, screened_sweep
from interp.models.sites import Component, Names, parse, split_names, why_none


def is_layer(part: Component) -> bool:
    """Whether it is all the neurons of a layer."""
    return part.site.kind == "neurons" and part.neuron is None


def layers_to_rank(evaluator: Evaluator, names: Names | None, positions: Indices) -> list[Component]:
    """The layers that `neurons`, or names such as `L11.neurons`, stand for. None of them for other names."""
    if names is None:
        return []
    if [name.lower() for name in split_names(names)] == ["neurons"]:
        if not (layers := evaluator.reaching(evaluator.select(None, "neurons"), positions)):
            raise InputError(why_none(evaluator.config, "neurons"))
        return layers
    parts = parse(names, evaluator.config)
    layers = [part for part in parts if is_layer(part)]
    if layers and len(layers) < len(parts):
        raise InputError(
            f"{layers[0]} ranks that layer's neurons, so it cannot be listed with other components; "
            f"{Component(layers[0].site.at('mlp_out'))} is the layer's MLP as a whole"
        )
    return layers


def neuron_labels(neurons: Neurons) -> pd.DataFrame:
    return pd.DataFrame({"component": [str(neurons.component(number)) for number in range(len(neurons))]})


def rank_neurons(evaluator: Evaluator, batch: Batch, edit: BoundEdit) -> tuple[Screened, list[Component]]:
    """The screen of an edit of whole layers on these examples, and the neurons with the largest effects."""
    neurons = Neurons(edit, evaluator.config)
    screened = screened_sweep(evaluator.backend, batch, neurons, evaluator.metric, None, title="Ranking neurons")
    return screened, [neurons.component(number) for number in screened.rows]
