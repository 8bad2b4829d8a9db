"""A model that the engine trained, as a plain value. Commands analyse it without importing TransformerLens."""

from dataclasses import dataclass

from interp.models.config import Config
from interp.models.text import Codec
from interp.models.weight_names import State


@dataclass(frozen=True, eq=False)
class ModelState:
    """It has no hooks and no forward pass, so only the engine runs it."""

    config: Config
    tensors: State
    codec: Codec
