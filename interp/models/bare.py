"""A stand-in for a model that the engine itself trained. It spares the seconds of importing TransformerLens."""

from collections.abc import Iterator

from torch import Tensor

from interp.models.codec import CODEC
from interp.models.config import Config
from interp.models.text import Codec
from interp.models.weight_names import State


class Bare:
    """Can be described and read like any model, but has no hooks and no forward pass, so only the engine runs it."""

    def __init__(self, config: Config, state: State, codec: Codec) -> None:
        self.cfg, self.hook_dict, self._state = config, dict[str, object](), state
        setattr(self, CODEC, codec)

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self._state.items())

    def parameters(self) -> Iterator[Tensor]:
        return iter(self._state.values())

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """None: the engine works out its own rotary frequencies, as it did in training."""
        return iter(())
