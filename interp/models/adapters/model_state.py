"""A model that the engine trained, as a plain value. Commands analyse it without importing TransformerLens."""

from torch import Tensor

from interp.models.config import Config
from interp.models.model import Model
from interp.models.text import Codec
from interp.models.weight_names import State


class ModelState(Model):
    has_hooks = False

    def __init__(self, config: Config, tensors: State, codec: Codec) -> None:
        self._config = config
        self._tensors = tensors
        self._codec = codec

    def _read_config(self) -> Config:
        return self._config

    def _read_codec(self) -> Codec:
        return self._codec

    def content(self) -> object:
        return self._config, sorted(self._tensors.items())

    def tensors(self) -> State:
        return dict(self._tensors)

    def _any_weight(self) -> Tensor:
        return self._tensors[min(self._tensors)]
