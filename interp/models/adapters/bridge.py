"""A `TransformerBridge`, which hangs hook points on another library's modules."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor, nn

from interp.models.adapters.bridge_layers import with_own_layers
from interp.models.adapters.lens_model import LensModel, find
from interp.models.adapters.rotary import rotary_embeddings, rotary_scale, rows_rotated_as_if_alone
from interp.models.config import Config, Extras
from interp.models.expert_hooks import experts_in
from interp.models.families import Family, positive
from interp.models.feed import Feed
from interp.models.fields import BRIDGE_SWITCHES, MIXTURE_SWITCHES, SWITCHES, Use
from interp.models.sites import Site, output_stack, sites
from interp.models.support import field_in_the_way, fields_ignored_by, require_language_model
from interp.models.weight_names import State, attention_name, block_name, final_norm_name, norm_name

_MULTIPLIERS = {"mixer_out": ("residual_multiplier", "ssm_out_multiplier"), "attn_out": ("attention_out_multiplier",)}
"""Of Granite and Falcon-H1. TransformerLens allows for none at another mixer, and for Falcon's from version 4."""


class Bridge(LensModel):
    _GAIN = "weight"

    @property
    def inner(self) -> Any:
        return self.module.original_model

    @property
    def _original_config(self) -> Any:
        return getattr(self.inner, "config", None)

    @property
    def _family(self) -> Family | None:
        return None

    def _read_config(self) -> Config:
        require_language_model(type(self.inner).__name__)
        return with_own_layers(super()._read_config(), self.module, self.hook_points)

    def _shape(self) -> Config:
        config = super()._shape()
        if self._sees_ahead():
            config = replace(config, attention_dir="bidirectional")
        # TransformerLens 4 takes a T5's MLPs to be four times as wide as the stream, which only the first T5s' are.
        if self._is_t5 and config.d_mlp:
            config = replace(config, d_mlp=self._original_config.d_ff)
        return config

    def _sees_ahead(self) -> bool:
        """A bridge calls itself causal even where its Hugging Face model has the mask turned off."""
        settings = self._original_config
        bidirectional = getattr(settings, "use_bidirectional_attention", None) in (True, "all")
        return bidirectional or getattr(settings, "is_causal", True) is False

    def _extras(self, shape: Config) -> Extras:
        """Of an unknown family, only a cap on the logits is noted."""
        return Extras(logit_cap=positive(getattr(self.module.cfg, "output_logits_soft_cap", None)))

    @property
    def padding_token(self) -> int | None:
        return getattr(self._original_config, "pad_token_id", None)

    @property
    def stop_tokens(self) -> list[int]:
        tokens = find(self.inner, "generation_config.eos_token_id")
        return [] if tokens is None else np.ravel(tokens).tolist()

    def _weights(self) -> State:
        paths = _weight_paths(self.config, projections=not (self._family and self._family.own_projections))
        for site in filter(self.has_gate_beside, sites(self.config, "q")):  # TransformerLens cannot split these
            del paths[f"{attention_name(site)}.W_Q"], paths[f"{attention_name(site)}.b_Q"]
        found = {name: find(self.module, path) for name, path in paths.items()}
        state = {name: tensor for name, tensor in found.items() if isinstance(tensor, Tensor)}
        if "pos_embed.W_pos" in state:  # OPT's table starts with two rows that stand for no position
            offset = find(self.module, "pos_embed.original_component.offset") or 0
            state["pos_embed.W_pos"] = state["pos_embed.W_pos"][offset:]
        if isinstance(unembedding := find(self.module, "unembed.weight"), Tensor):
            state["unembed.W_U"] = unembedding.T
        return state

    @cached_property
    def _rotary_embeddings(self) -> list[nn.Module]:
        return rotary_embeddings(self.inner)

    def _rotary_scale(self, layer: int) -> float:
        return rotary_scale(self._rotary_embeddings, layer)

    def obstacle(self, use: Use) -> str | None:
        ignored = fields_ignored_by(self._family, self.settings) if use == "engine" else []
        switches = SWITCHES | BRIDGE_SWITCHES | (MIXTURE_SWITCHES if self._family and self._family.mixture else {})
        return field_in_the_way(self.settings, self.config, use, switches, ignored)

    def experts_module(self, layer: int) -> nn.Module:
        return experts_in(self.module.blocks[layer])

    @property
    def can_edit_resid_mid(self) -> bool:
        """A tensor that is returned at hook_resid_mid reaches only the MLP."""
        return False

    def has_gate_beside(self, site: Site) -> bool:
        return site.kind == "q" and f"{block_name(site)}.attn.hook_q_gate" in self.hook_points

    def scale_after_hook(self, site: Site) -> float:
        if site.kind == "attn_out" and find(self.module, f"{block_name(site)}.residual_contribution_scale"):
            return 1.0  # such a block has a hook of its own, on the scaled output
        return math.prod(getattr(self._original_config, name, 1.0) for name in _MULTIPLIERS.get(site.kind, ()))

    def _open_to_user_hooks(self) -> Iterable[nn.Module]:
        """A bridge hangs torch hooks of its own on the modules that it wraps, so only hook points count."""
        return self.hook_points.values()

    def torch_modules(self) -> list[nn.Module]:
        return [*self.module.modules(), *self.inner.modules()]

    def forward(self, feed: Feed) -> Tensor:
        with rows_rotated_as_if_alone(self._rotary_embeddings, feed.tokens):
            return super().forward(feed)

    def _forward_with_source(self, source: Tensor, tokens: Tensor) -> Tensor:
        return self.module(source, decoder_input_ids=tokens)


def _weight_paths(config: Config, *, projections: bool) -> dict[str, str]:
    """From our name for each weight that the model may have to its path in the bridge."""
    paths = {"embed.W_E": "embed.weight", "unembed.b_U": "unembed.bias"}
    if config.positional_embedding_type == "standard":
        paths["pos_embed.W_pos"] = "pos_embed.weight"
    attentions = sites(config, "z")
    mlps = sites(config, "mlp_out")
    for name in map(attention_name, attentions) if projections else ():
        paths |= {f"{name}.{kind}_{letter}": f"{_bridged(name)}.{kind}_{letter}" for kind in "Wb" for letter in "QKVO"}
    for name in (block_name(site) + ".mlp" for site in mlps):
        paths |= {f"{name}.{part}": f"{_bridged(name)}.{part}" for part in ("W_in", "W_gate", "W_out", "b_in", "b_out")}
    for name in [*map(norm_name, attentions + mlps), final_norm_name(output_stack(config))]:
        paths |= {f"{name}.w": f"{_bridged(name)}.weight", f"{name}.b": f"{_bridged(name)}.bias"}
    return paths


def _bridged(name: str) -> str:
    if name.startswith("decoder."):
        name = name.replace(".attn", ".self_attn")
    return name.replace("coder.", "coder_blocks.").replace("_final_ln", "_ln_final")
