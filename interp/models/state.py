"""Weights out of any model and into ours, always under the names that TransformerLens 3 gives them."""

import torch

from interp.errors import InputError
from interp.models.config import Config
from interp.models.model import AnyModel
from interp.models.opening import open_model
from interp.models.weight_names import State, shapes


def read_state(model: AnyModel) -> State:
    return open_model(model).tensors()


def write_state(model: AnyModel, config: Config, state: State) -> None:
    """Copy weights into a model built from `config`. Every name and shape must match."""
    check_state(config, state)
    views = read_state(model)
    with torch.no_grad():
        for name, tensor in state.items():
            views[name].copy_(tensor)


def check_state(config: Config, state: State) -> None:
    expected = shapes(config)
    found = {name: tuple(tensor.shape) for name, tensor in state.items()}
    for name in sorted(expected.keys() | found.keys()):
        if expected.get(name) != found.get(name):
            raise InputError(
                f"weight {name} should be {expected.get(name, 'absent')}, but is {found.get(name, 'absent')}"
            )
