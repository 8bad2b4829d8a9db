"""A model has too many neurons to edit each in turn. So all are ranked by gradient, and the top ones are measured."""

from functools import partial

from analyses.evaluator import Evaluator
from analyses.ranking import Ranking
from interp.data.batch import Batch
from interp.edits.edit import BoundEdit
from interp.edits.positions import Indices
from interp.errors import InputError
from interp.measure.estimates import estimate_neurons
from interp.models.sites import Component, Names, parse, split_names


def layers_to_rank(evaluator: Evaluator, names: Names | None, positions: Indices) -> list[Component]:
    """The layers that `neurons`, or names such as `L11.neurons`, stand for. None of them for other names."""
    if names is None:
        return []
    if [name.lower() for name in split_names(names)] == ["neurons"]:
        if not (layers := evaluator.reaching(evaluator.select(None, "neurons"), positions)):
            raise InputError("this model is attention-only: it has no neurons")
        return layers
    parts = parse(names, evaluator.config)
    layers = [part for part in parts if part.site.kind == "neurons" and part.neuron is None]
    if layers and len(layers) < len(parts):
        raise InputError(
            f"{layers[0]} ranks that layer's neurons, so it cannot be listed with other components; "
            f"{Component(layers[0].site.at('mlp_out'))} is the layer's MLP as a whole"
        )
    return layers


def rank_neurons(
    evaluator: Evaluator, edited: Batch, edit: BoundEdit, count: int | None = None
) -> tuple[Ranking, list[Component]]:
    """The ranking, and its top neurons. `edit` is of whole layers, and is made in the run on `edited`."""

    def neuron(number: int) -> Component:
        layer, index = divmod(number, evaluator.config.d_mlp)
        return Component(edit.components[layer].site, neuron=index)

    estimate = partial(estimate_neurons, evaluator.backend, edited, edit)
    ranking = Ranking.of("neuron", evaluator.metric, estimate, neuron, count)
    return ranking, list(map(neuron, ranking.top))
