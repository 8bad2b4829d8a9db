"""A bridge round a Hugging Face model, whose own config says more than the bridge's summary of it."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor

from interp.models.adapters import block_weights
from interp.models.adapters.bridge import Bridge
from interp.models.config import Config, Extras
from interp.models.families import FAMILIES, Family, of_family
from interp.models.fields import GAIN_FROM_ONE, MODEL_TYPES, Use
from interp.models.precision import widened
from interp.models.settings import flat_settings
from interp.models.sites import sites
from interp.models.stray_fields import stray_fields
from interp.models.support import has_field
from interp.models.weight_names import ROTARY, State, attention_name


class HuggingFaceBridge(Bridge):
    @cached_property
    def settings(self) -> dict[str, Any]:
        fields = flat_settings(self.inner.config)
        stray = stray_fields(self.inner, fields)
        return {"model_type": None} | {name: value for name, value in fields.items() if name not in stray}

    def _raw_settings(self) -> dict[str, Any]:
        return self.inner.config.to_dict()

    @property
    def _family(self) -> Family | None:
        return FAMILIES.get(self.inner.config.model_type)

    def _shape(self) -> Config:
        config = super()._shape()
        if self._family and ("query_pre_attn_scalar" in self.settings or not self._family.scales_scores):
            return replace(config, attn_scale=self.settings.get("query_pre_attn_scalar", 1) ** 0.5)
        return config

    def _extras(self, shape: Config) -> Extras:
        if self._family is None:
            return super()._extras(shape)
        extras = of_family(self._family, self.settings, shape.n_layers, shape.d_model)
        scales = tuple(map(self._rotary_scale, range(shape.n_layers)))
        return replace(extras, rotary_scales=() if set(scales) == {1} else scales)

    def _weights(self) -> State:
        found: block_weights.Found = {**super()._weights()}
        if self._family is None:
            offset = float(self.settings["model_type"] in GAIN_FROM_ONE)
        else:
            offset = self._family.gain_offset
            found |= self._own_weights(self._family)
        state = {name: tensor for name, tensor in found.items() if isinstance(tensor, Tensor)}
        if offset:
            state |= {name: widened(gain) + offset for name, gain in state.items() if name.endswith(".w")}
        return state

    def _own_weights(self, family: Family) -> block_weights.Found:
        found = block_weights.per_layer_embeddings(self.inner.get_decoder()) if self.config.extras.ple_width else {}
        for layer in range(self.config.n_layers):
            own = block_weights.of_block(self.module.blocks[layer].original_component, family, self.config, layer)
            found |= {f"blocks.{layer}.{name}": weight for name, weight in own.items()}
        return found

    def reads_heads_at_norms(self) -> bool:
        return self._family is not None and self._family.own_projections

    def _rotary_frequencies_by_layer(self, buffers: State) -> State:
        if not any(name.endswith("attention_inv_freq") for name in buffers):
            return {}
        kinds = self.inner.config.get_text_config().layer_types
        return {
            f"{attention_name(site)}.{ROTARY}": buffers[f"{kinds[site.layer]}_inv_freq"]
            for site in sites(self.config, "z")
        }

    def obstacle(self, use: Use) -> str | None:
        if self.settings["model_type"] not in MODEL_TYPES[use]:
            return has_field("model_type", self.settings["model_type"])
        return super().obstacle(use)
