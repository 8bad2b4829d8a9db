"""A model's activations on examples, by name."""

from numbers import Integral

import torch
from torch import Tensor

from interp.arithmetic import exact
from interp.backends.backend import Choice
from interp.backends.choice import choose_backend
from interp.data.texts import Prompts, as_batch
from interp.edits.positions import Positions, as_indices, located, present
from interp.edits.writes import WHOLE, index_of
from interp.errors import InputError
from interp.measure.head_results import is_result, readout_of_heads, recorded_as
from interp.measure.recording import finite_activations, outcomes, zero_at_padding
from interp.models.model import AnyModel
from interp.models.opening import open_model
from interp.models.sites import Names, is_expert, parse, parse_name, split_names
from interp.models.tokens import at_positions


@exact
def activations(
    model: AnyModel, data: Prompts, components: Names, *, positions: Positions = None, executor: Choice = "auto"
) -> dict[str, Tensor]:
    """Record activations.

    Args:
        model: The model to run.
        data: Examples, a text, or a list of texts.
        components: Names such as `"L8.resid_post"`. `"L9H6"` is a head's output before `W_O`, and `"L9H6.result"` what
            it adds to the residual stream.
        positions: Indices, `"last"`, or names such as `"subject:last"`. By default, every token.
        executor: `"auto"`, `"engine"` or `"hooks"`.

    Returns:
        For each name, a tensor `[example, position, feature]` on the CPU, with zeros after the end of a shorter example
        or span. For one token that is not in a list, it is `[example, feature]`. A pattern's features are its keys. A
        name for all the heads of a layer, such as `L9.pattern`, gives an axis of heads before the features. A neuron
        has one feature, and `L11.neurons` one for each of the layer's neurons. `L3.router` has each expert's
        weight, and `L3.experts` an axis of experts.
    """
    model = open_model(model)
    data = as_batch(data, model)
    indices = as_indices(positions)
    backend = choose_backend(model, data, executor)
    names = split_names(components)
    parse(map(recorded_as, names), backend.config)
    parts = {name: parse(recorded_as(name), backend.config) for name in names}
    readout = readout_of_heads(model) if any(map(is_result, names)) else None
    whole = data.feed(backend.config)
    found: dict[str, Tensor] = {}
    backend.check_readable(data, {group[0].site for group in parts.values()})
    places = {}
    for side in {group[0].site.on_source for group in parts.values()} if indices else ():
        assert indices is not None
        for index, has in zip(indices, present(whole, [side], indices).T, strict=True):
            if not has.all():
                lacking = data.described.named(~has)
                raise InputError(f"there is no position {index} in {lacking}; count from the end, as in -1")
        places[side] = located(whole, side, indices)[0]
    for rows, feed, outcome in outcomes(backend, data, {part.site for group in parts.values() for part in group}):
        for name, group in parts.items():
            site = group[0].site
            value = outcome.activations[site]
            if site.kind == "expert" and not is_expert(name):
                value = torch.stack([outcome.activations[part.site] for part in group], 2)
            real = feed.mask(site.on_source)
            if indices is not None:
                own = places[site.on_source][rows].to(value.device)
                value = at_positions(value, own)
                real = own >= 0
            asked = parse_name(recorded_as(name))
            chosen = WHOLE if asked is None else index_of(asked)
            value = readout.head_results(site, value, chosen) if readout and is_result(name) else value[:, :, chosen]
            value = zero_at_padding(value, real)
            if name not in found:
                width = places.get(site.on_source, whole.side(site.on_source)).shape[1]
                features = whole.side(site.keys_on_source).shape[1] if site.kind == "pattern" else value.shape[-1]
                found[name] = torch.zeros(len(data), width, *value.shape[2:-1], features, dtype=value.dtype)
            found[name][rows, : value.shape[1], ..., : value.shape[-1]] = finite_activations(value).cpu()
    alone = isinstance(positions, str | Integral) or getattr(positions, "ndim", None) == 0
    return {name: value[:, 0] if alone and value.shape[1] == 1 else value for name, value in found.items()}
