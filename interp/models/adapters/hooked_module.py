"""A torch module with TransformerLens's hook points. Our own encoder-decoder and classifier are just that."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from interp.models.codec import CODEC
from interp.models.config import Config
from interp.models.lens import LensModule
from interp.models.model import Model
from interp.models.precision import HALF, computes_in_float32
from interp.models.snapshot import snapshot_of
from interp.models.text import Codec, IdCodec
from interp.models.turns import turn
from interp.models.weight_names import State

NAME = "headwise_name"
WARNINGS = "headwise_warnings"
"""The attributes under which a model that Headwise has loaded keeps these."""


class HookedModule(Model):
    def __init__(self, module: LensModule) -> None:
        self._module = module

    @property
    def module(self) -> LensModule:
        return self._module

    def _read_config(self) -> Config:
        return self.module.cfg

    def _read_codec(self) -> Codec:
        return getattr(self.module, CODEC, IdCodec())

    @property
    def name(self) -> str | None:
        """Of a folder, only its last part. TransformerLens calls a model that has no name "custom"."""
        name = str(vars(self.module).get(NAME) or getattr(self.module.cfg, "model_name", None) or "custom")
        if name == "custom":
            return None
        return Path(name).name if Path(name).is_absolute() else name

    @property
    def warnings(self) -> list[str]:
        return list(vars(self.module).get(WARNINGS, ()))

    def content(self) -> object:
        root = self.inner
        kinds = [(name, type(module).__qualname__) for name, module in root.named_modules()]
        return self.config, self._raw_settings(), kinds, list(root.named_parameters()), list(root.named_buffers())

    def _raw_settings(self) -> dict[str, Any]:
        return vars(self.module.cfg)

    def snapshot(self) -> object | None:
        modules = snapshot_of(self.inner)
        return None if modules is None else (modules, self.config)

    def tensors(self) -> State:
        return {name: tensor.detach() for name, tensor in self.module.named_parameters()}

    def _any_weight(self) -> Tensor:
        return next(self.inner.parameters())

    @property
    def computes_in_half(self) -> bool:
        return self.dtype in HALF and not computes_in_float32(self.inner)

    def has_user_hooks(self) -> bool:
        with turn(self.inner):
            return any(module._forward_hooks or module._forward_pre_hooks for module in self._open_to_user_hooks())

    def _open_to_user_hooks(self) -> Iterable[nn.Module]:
        return self.module.modules()
