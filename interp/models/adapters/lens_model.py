"""What TransformerLens's own kinds of model share: a `cfg`, which is read into our `Config`."""

import math
import re
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from interp.models.adapters.hooked_module import HookedModule
from interp.models.codec import CODEC, LENS_TOKENIZER, loaded_codec
from interp.models.config import PLAIN, Architecture, Config, ExtendedConfig, Extras
from interp.models.settings import flat_settings
from interp.models.sites import Site
from interp.models.text import PROBE, Codec, IdCodec, TokenizerCodec, around
from interp.models.weight_names import ROTARY, State

_NORMS: dict[str, Any] = {name.upper(): name for name in ("LN", "LNPre", "RMS", "RMSPre")}
_LAYER_MATRIX = re.compile(r"(attn|mlp)\.W_")


class LensModel(HookedModule):
    is_defined_by_config = False
    _GAIN: str
    """What a norm calls its gain."""

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The fields of its own config that are set."""
        return flat_settings(self.module.cfg)

    @property
    @abstractmethod
    def _original_config(self) -> Any:
        """The config that says how it generates."""

    @property
    def _is_t5(self) -> bool:
        return self.module.cfg.positional_embedding_type == "relative_positional_bias"

    def _read_config(self) -> Config:
        config = self._shape()
        extras = self._extras(config)
        return config if extras == PLAIN else ExtendedConfig(**vars(config), added=extras)

    @abstractmethod
    def _extras(self, shape: Config) -> Extras: ...

    def _shape(self) -> Config:
        """As the `cfg` has it. A subclass corrects what its kind does otherwise."""
        cfg = self.module.cfg
        architecture = self._architecture()
        # TransformerLens takes any attention_dir but "causal" to be bidirectional, and so must we.
        causal = architecture == "encoder-decoder" or (architecture == "decoder" and cfg.attention_dir == "causal")
        config = Config(
            d_vocab=cfg.d_vocab,
            n_ctx=cfg.n_ctx,
            d_model=cfg.d_model,
            n_layers=self._depth("decoder") or cfg.n_layers,
            n_heads=cfg.n_heads,
            d_head=cfg.d_head,
            d_mlp=0 if cfg.attn_only else cfg.d_mlp or 4 * cfg.d_model,
            d_vocab_out=cfg.d_vocab_out if cfg.d_vocab_out > 0 else None,
            act_fn=cfg.act_fn or "relu",
            normalization_type=_NORMS.get(str(cfg.normalization_type).upper()),
            eps=cfg.eps,
            positional_embedding_type=cfg.positional_embedding_type,
            attention_dir="causal" if causal else "bidirectional",
            attn_scale=self._attn_scale() if cfg.use_attn_scale else 1.0,
            n_key_value_heads=cfg.n_key_value_heads,
            gated_mlp=cfg.gated_mlp,
            parallel_attn_mlp=cfg.parallel_attn_mlp,
            rotary_adjacent_pairs=cfg.rotary_adjacent_pairs,
            architecture=architecture,
            n_encoder_layers=self._depth("encoder"),
        )
        if self._is_t5:  # whatever its config says
            return replace(config, normalization_type="RMS", attn_scale=1.0)
        return config

    def _attn_scale(self) -> float | None:
        """None for the usual one."""
        cfg = self.module.cfg
        if cfg.attn_scale <= 0 or math.isclose(cfg.attn_scale**2, cfg.d_head):
            return None
        return float(cfg.attn_scale)

    def _architecture(self) -> Architecture:
        if self._depth("encoder"):
            return "encoder-decoder"
        kind = type(self.inner).__name__
        return "masked" if kind == "HookedEncoder" or kind.endswith("ForMaskedLM") else "decoder"

    def _depth(self, stack: str) -> int:
        names = (name for name in self.hook_points if name.startswith(stack))
        matches = (re.match(rf"{stack}(?:_blocks)?\.(\d+)\.", name) for name in names)
        return max((int(match[1]) + 1 for match in matches if match), default=0)

    def _read_codec(self) -> Codec:
        module = self.module
        if LENS_TOKENIZER in vars(module):
            return loaded_codec(module)
        if hasattr(module, CODEC):
            return getattr(module, CODEC)
        if self.lens_tokenizer is None:
            return IdCodec()
        start = getattr(self._original_config, "decoder_start_token_id", None)
        codec = TokenizerCodec(module.tokenizer, self.config.architecture, start)
        if self.config.architecture != "decoder" or not hasattr(module, "to_tokens"):
            return codec
        # TransformerLens gives a tokenizer a BOS whether it had one or not, so only the model knows what is meant.
        opening, _ = around(module.to_tokens(PROBE)[0].tolist(), codec.plain(PROBE))
        return replace(codec, opening=tuple(opening))

    @property
    def lens_tokenizer(self) -> Any:
        return getattr(self.module, "tokenizer", None)

    def snapshot(self) -> object | None:
        modules = super().snapshot()
        return None if modules is None else (modules, repr(self.settings))

    def tensors(self) -> State:
        state = self._weights()
        if self.config.has_encoder and self._scales_output():
            state["unembed.W_U"] = state["unembed.W_U"] * self.config.d_model**-0.5
        if self.config.positional_embedding_type == "rotary":
            state |= self._rotary_frequencies()
        home = self.device
        return {name: x.detach() if _LAYER_MATRIX.search(name) else x.detach().to(home) for name, x in state.items()}

    @abstractmethod
    def _weights(self) -> State: ...

    def _scales_output(self) -> bool:
        """T5 shrinks the residual stream before an unembedding that is tied to the embedding."""
        settings = self._original_config
        return self._is_t5 and getattr(settings, "scale_decoder_outputs", settings.tie_word_embeddings)

    def _buffers(self) -> State:
        """By the last part of their names."""
        return {name.rpartition(".")[2]: buffer for name, buffer in self.inner.named_buffers()}

    def _rotary_frequencies(self) -> State:
        """Read from the model's own tables, so that every way of scaling them is covered."""
        buffers = self._buffers()
        if by_layer := self._rotary_frequencies_by_layer(buffers):  # first, since a vision tower has a table too
            return by_layer
        for name in ("original_inv_freq", "inv_freq"):  # under LongRoPE, the second depends on the last input
            if name in buffers:
                return {ROTARY: buffers[name]}
        for sin, cos in (("rotary_sin", "rotary_cos"), ("sin_cached", "cos_cached")):
            if sin in buffers and len(buffers[sin]) > 1:
                return {ROTARY: self._frequencies_of_tables(buffers[sin], buffers[cos])}
        return {}

    def _rotary_frequencies_by_layer(self, buffers: State) -> State:
        """Nothing, unless they differ between layers."""
        return {}

    def _frequencies_of_tables(self, sin: Tensor, cos: Tensor) -> Tensor:
        angles = torch.atan2(sin[1], cos[1])
        return angles[::2] if self.config.rotary_adjacent_pairs else angles[: len(angles) // 2]

    @property
    def rotary_switch(self) -> int | None:
        if self.settings.get("rope_type") == "longrope":
            return self.settings["original_max_position_embeddings"]
        return None

    @abstractmethod
    def _rotary_scale(self, layer: int) -> float:
        """YaRN and LongRoPE lengthen both the query and the key."""

    def score_divisor(self, layer: int) -> float:
        divisor = super().score_divisor(layer)
        if "attention_multiplier" in self.settings:
            divisor = 1 / self.settings["attention_multiplier"]
        if self._scales_scores_by_layer():
            divisor *= layer + 1
        return divisor / self._rotary_scale(layer) ** 2

    def _scales_scores_by_layer(self) -> bool:
        return bool(self.settings.get("scale_attn_by_inverse_layer_idx"))

    def has_wide_norm(self, site: Site) -> bool:
        if site.kind not in ("q", "k") or site.stack:
            return False
        gain = find(self.module.blocks[site.layer], f"attn.{site.kind}_norm.{self._GAIN}")
        return isinstance(gain, Tensor) and gain.ndim == 1 and len(gain) > self.config.attention(site.layer).d_head


def find(root: Any, path: str) -> Any:
    """What a dotted path leads to, or None."""
    for part in path.split("."):
        try:
            root = getattr(root, part)
        except (AttributeError, NotImplementedError):
            return None
    return root
