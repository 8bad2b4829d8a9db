"""TransformerLens 3's `HookedTransformer`, `HookedEncoder` and `HookedEncoderDecoder`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from interp.models.adapters.lens_model import LensModel
from interp.models.config import Config, ExtendedConfig, Extras
from interp.models.families import of_hooked_transformer
from interp.models.fields import SWITCHES, Use
from interp.models.layers import Experts
from interp.models.sites import sites
from interp.models.support import field_in_the_way
from interp.models.weight_names import ROTARY, State, attention_name


class HookedTransformer(LensModel):
    _GAIN = "w"

    @property
    def _original_config(self) -> Any:
        return self.module.cfg

    def _extras(self, shape: Config) -> Extras:
        extras = of_hooked_transformer(vars(self.module.cfg))
        if not self.settings.get("num_experts"):
            return extras
        layers = ExtendedConfig(**vars(shape), added=extras).layers
        return replace(extras, layers=tuple(replace(layer, mlp=Experts()) for layer in layers))

    def _weights(self) -> State:
        """Grouped-query attention keeps its own keys and values behind an underscore."""
        return {name.replace("._", "."): tensor for name, tensor in self.module.named_parameters()}

    def _rotary_frequencies_by_layer(self, buffers: State) -> State:
        if not self.settings.get("rotary_base_local"):
            return {}
        tables = dict(self.module.named_buffers())
        return {
            f"{name}.{ROTARY}": self._frequencies_of_tables(tables[f"{name}.rotary_sin"], tables[f"{name}.rotary_cos"])
            for name in map(attention_name, sites(self.config, "z"))
        }

    def _rotary_scale(self, layer: int) -> float:
        return self.module.cfg.yarn_attention_factor if self.settings.get("use_yarn_rope") else 1.0

    def obstacle(self, use: Use) -> str | None:
        return field_in_the_way(self.settings, self.config, use, SWITCHES)

    def _forward_with_source(self, source: Tensor, tokens: Tensor) -> Tensor:
        return self.module(source, tokens, one_zero_attention_mask=torch.ones_like(source))
