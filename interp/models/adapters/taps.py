"""Where each site is among a Hugging Face model's own modules, learnt from its TransformerLens twin."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from jaxtyping import Int
from torch import Tensor, nn

from interp.errors import InputError
from interp.models.config import Config
from interp.models.expert_hooks import experts_in
from interp.models.hooks import hook_point
from interp.models.model import Model
from interp.models.sites import MIXTURE_KINDS, Component, Site

Side = Literal["input", "output", "softmax", "experts"]

_SIDES: dict[str, Side] = {"hook_in": "input", "hook_out": "output", "hook_pattern": "softmax"}
_FUSED = ("c_attn", "qkv_proj", "Wqkv", "query_key_value")
_SUBLAYERS = {"attn_out": ("self_attn",), "mlp_out": ("mlp", "shared_mlp")}
_OUTPUT_PROJECTIONS = ("c_proj", "out_proj", "o_proj", "dense")
_MULTIPLIERS = {"attn_out": ("residual_multiplier", "attention_out_multiplier"), "mlp_out": ("residual_multiplier",)}
"""Where a config has one, the twin may hook the scaled output, which no module of the model gives."""


@dataclass(frozen=True, eq=False)
class Tap:
    """A module, by its dotted path, and which of its tensors is the site's activation."""

    path: str
    side: Side
    columns: Int[Tensor, " feature"] | None = None
    """Of a layer that gives queries, keys and values at once, those that are the site's."""
    scale: float = 1.0
    """What the block multiplies it by, before adding it to the stream."""


class Taps:
    def __init__(self, given: Any, twin: Model) -> None:
        self._given = given
        self._twin = twin
        self._known = {} if given.config.model_type == "t5" else _wrapped_modules(given, twin)

    def of(self, site: Site) -> Tap:
        if self._given.config.model_type == "t5":  # under TransformerLens 3, its twin is no bridge
            return _in_t5(site)
        if site.kind in MIXTURE_KINDS:
            experts = experts_in(self._given.get_submodule(self.of(site.at("resid_pre")).path))
            return Tap(next(path for path, module in self._given.named_modules() if module is experts), "experts")
        point = hook_point(self._twin, site)
        if tap := self._known.get(id(point)):
            if self._twin.has_gate_beside(site):
                return replace(tap, columns=_query_columns(self._twin.config, site))
            return replace(tap, scale=self._twin.scale_after_hook(site))
        if site.kind in ("q", "k", "v", "z"):
            return self._in_attention(site)
        for multiplier in _MULTIPLIERS.get(site.kind, ()):
            if hasattr(self._given.config, multiplier):
                module = self._child(site, site.at("resid_pre"), _SUBLAYERS[site.kind])
                return Tap(module, "output", scale=getattr(self._given.config, multiplier))
        raise not_found(site)

    def _in_attention(self, site: Site) -> Tap:
        """The twin has these as layers or hook points of its own making."""
        attention = site.at("pattern")
        if site.kind == "z":
            return Tap(self._child(site, attention, _OUTPUT_PROJECTIONS), "input")
        if self._twin.has_wide_norm(site):
            return Tap(self._child(site, attention, (f"{site.kind}_norm",)), "output")
        path = self._child(site, attention, _FUSED)
        return Tap(path, "output", _columns(self._twin.config, site, grouped=path.endswith("query_key_value")))

    def _child(self, site: Site, parent: Site, names: tuple[str, ...]) -> str:
        path = self.of(parent).path
        for name, _ in self._given.get_submodule(path).named_children():
            if name in names:
                return f"{path}.{name}"
        raise not_found(site)


def not_found(site: Site) -> InputError:
    return InputError(
        f"{Component(site)} cannot be edited among this Hugging Face model's own modules; open the model with "
        "load_pretrained, and edit that"
    )


def _wrapped_modules(given: Any, twin: Model) -> dict[int, Tap]:
    """By the id of a hook point. A bridge puts a wrapper, which holds the hook points, in each module's place."""
    found: dict[int, Tap] = {}

    def search(own: nn.Module, wrapper: nn.Module, path: str) -> None:
        for name, side in _SIDES.items():
            if name in wrapper._modules:
                found.setdefault(id(wrapper._modules[name]), Tap(path, side))
        copied = wrapper
        while (within := copied._modules.get("_original_component")) is not None:
            copied = within
        for name, child in own.named_children():
            if (counterpart := copied._modules.get(name)) is not None:
                search(child, counterpart, f"{path}.{name}" if path else name)

    search(given, twin.inner, "")
    return found


def _columns(config: Config, site: Site, *, grouped: bool) -> Int[Tensor, " feature"]:
    """Either all queries come first, or each key/value head has its own queries, key and value together."""
    groups = config.kv_heads if grouped else 1
    heads = [count // groups for count in (config.n_heads, config.kv_heads, config.kv_heads)]
    every = torch.arange(groups * sum(heads) * config.d_head).view(groups, -1, config.d_head)
    return every.split(heads, dim=1)["qkv".index(site.kind)].flatten()


def _query_columns(config: Config, site: Site) -> Int[Tensor, " feature"]:
    """Of a layer that gives each head's query and then its gate."""
    attention = config.attention(site.layer)
    every = torch.arange(2 * attention.n_heads * attention.d_head).view(attention.n_heads, 2, attention.d_head)
    return every[:, 0].flatten()


def _in_t5(site: Site) -> Tap:
    block = f"{'encoder' if site.stack == 'enc' else 'decoder'}.block.{site.layer}"
    attention = f"{block}.layer.1.EncDecAttention" if site.stack == "cross" else f"{block}.layer.0.SelfAttention"
    mlp = f"{block}.layer.{1 if site.stack == 'enc' else 2}.DenseReluDense"
    taps = {
        "resid_pre": Tap(block, "input"),
        "q": Tap(f"{attention}.q", "output"),
        "k": Tap(f"{attention}.k", "output"),
        "v": Tap(f"{attention}.v", "output"),
        "pattern": Tap(attention, "softmax"),
        "z": Tap(f"{attention}.o", "input"),
        "attn_out": Tap(attention, "output"),
        "neurons": Tap(f"{mlp}.wo", "input"),
        "mlp_out": Tap(mlp, "output"),
        "resid_post": Tap(block, "output"),
    }
    return taps[site.kind]
