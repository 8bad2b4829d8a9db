"""Which hook each site is, and running a model with ours attached."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from interp.errors import InputError
from interp.models.config import Config
from interp.models.expert_hooks import experts_changed
from interp.models.feed import Feed
from interp.models.model import Model
from interp.models.sites import MIXTURE_KINDS, Component, Kind, Site, mixer_output
from interp.models.tokens import at_positions
from interp.models.turns import turn
from interp.models.weight_names import block_name

Callback = Callable[[Site, Tensor], Tensor]
"""From a site and its activation to the activation that the model goes on with."""

HOOKS: dict[Kind, str] = {
    "resid_pre": "hook_resid_pre",
    "q": "attn.hook_q",
    "k": "attn.hook_k",
    "v": "attn.hook_v",
    "pattern": "attn.hook_pattern",
    "z": "attn.hook_z",
    "attn_out": "hook_attn_out",
    "resid_mid": "hook_resid_mid",
    "neurons": "mlp.hook_post",
    "mlp_out": "hook_mlp_out",
    "ple_out": "post_per_layer_input_norm.hook_out",
    "resid_post": "hook_resid_post",
}
_OTHER_MIXERS = ("conv", "mixer", "linear_attn", "mamba")
"""What a bridge calls the part that takes attention's place."""

OWN_FEED: ContextVar[Feed | None] = ContextVar("own_feed", default=None)
"""What Headwise itself is running the model on, if it is. The hooks of `edited` then need not work it out."""
PROBING = ContextVar("probing", default=False)
"""Whether Headwise is finding out what the model's hooks can do. The hooks of `edited` then stand aside."""
_LAST: set[int] = set()
"""The ids of the torch hooks now in place that must come last."""


def hook_names(site: Site) -> tuple[str, ...]:
    """What a site's hook may be called: first as in version 3, then as in a bridged encoder-decoder."""
    if site.kind == "mixer_out":
        return tuple(f"{block_name(site)}.{mixer}.hook_out" for mixer in _OTHER_MIXERS)
    hook = HOOKS[site.kind]
    if site.stack == "cross":
        hook = hook.replace("attn", "cross_attn")
    name = f"{block_name(site)}.{hook}"
    if not site.stack:
        return (name,)
    if site.stack == "dec":
        hook = hook.replace("attn.", "self_attn.")
    return name, f"{block_name(site).replace('.', '_blocks.')}.{hook}"


def _after_norm(site: Site) -> tuple[str, ...]:
    """Version 3's own models have no hook until after the rotation, which treats each head alone."""
    return tuple(f"{block_name(site)}.attn.{hook}" for hook in (f"hook_{site.kind}_normed", f"hook_rot_{site.kind}"))


def hook_point(model: Model, site: Site) -> Any:
    names = _after_norm(site) if model.has_wide_norm(site) else hook_names(site)
    if site.kind in ("q", "k", "v") and model.reads_heads_at_norms():
        names = (f"{block_name(site)}.attn.{site.kind}_norm.hook_in",)
    for name in names:
        if name in model.hook_points:
            return model.hook_points[name]
    raise InputError(f"this model has no hook for {Component(site)} ({names[-1]})")


@dataclass(frozen=True)
class Hook:
    site: Site
    callback: Callback
    last: bool = False
    """Whether it must follow every other hook of ours at its site, even one that is added later."""


def without_middles(config: Config, watched: Iterable[Site], callback: Callback) -> list[Hook]:
    """For a model in which no hook can change `resid_mid`. The same change is made to the mixer's output."""
    entering: dict[Site, Tensor] = {}

    def remember(site: Site, value: Tensor) -> Tensor:
        entering[site] = value
        return value

    def change(site: Site, value: Tensor) -> Tensor:
        stream = entering.pop(site.at("resid_pre")) + entering.pop(site.at("mixer_out"), 0) + value
        return value + (callback(site.at("resid_mid"), stream) - stream)

    hooks = []
    for site in set(watched):
        if site.kind == "resid_mid":
            hooks.append(Hook(site.at("resid_pre"), remember, last=True))
            if config.layer(site.layer).beside:  # it runs before attention
                hooks.append(Hook(site.at("mixer_out"), remember, last=True))
            hooks.append(Hook(mixer_output(config, site), change, last=True))
        else:
            hooks.append(Hook(site, callback))
    return hooks


@contextmanager
def in_order(handle: RemovableHandle, last: bool) -> Iterator[None]:
    """For a torch hook that has just been added: see `Hook.last`. It is removed at the end."""
    table: Any = handle.hooks_dict_ref()
    if last:
        _LAST.add(handle.id)
    for key in [key for key in table if key in _LAST]:
        table.move_to_end(key)
    try:
        yield
    finally:
        _LAST.discard(handle.id)
        handle.remove()


@contextmanager
def attached(model: Model, watched: Iterable[Site], callback: Callback) -> Iterator[None]:
    """Call back at some sites in this thread's calls of the model, while other threads' analyses wait."""
    with turn(model.inner), hooked(model, watched, callback, thread=get_ident()):
        yield


@contextmanager
def hooked(model: Model, watched: Iterable[Site], callback: Callback, thread: int | None = None) -> Iterator[None]:
    """Call back at some sites, after the user's own hooks. Whatever happens, only ours are removed at the end."""
    watched = set(watched)
    in_mixtures = {site for site in watched if site.kind in MIXTURE_KINDS}
    if model.can_edit_resid_mid:
        hooks = [Hook(site, callback) for site in watched - in_mixtures]
    else:
        hooks = without_middles(model.config, watched - in_mixtures, callback)
    rows: dict[int, int] = {}

    def count_rows(_: Site, stream: Tensor) -> Tensor:
        rows[get_ident()] = len(stream)
        return stream

    def by_row(site: Site, value: Tensor) -> Tensor:
        """Experts take all rows as one."""
        if thread not in (None, get_ident()):
            return value
        return callback(site, value.unflatten(0, (rows[get_ident()], -1))).flatten(0, 1)

    hooks += [Hook(stream, count_rows) for stream in {site.at("resid_pre") for site in in_mixtures}]

    def function_for(site: Site, visit: Callback) -> Callable[..., Tensor | None]:
        def function(value: Tensor, hook: Any) -> Tensor | None:
            if thread not in (None, get_ident()):
                return None
            if site.kind == "pattern":
                result = visit(site, value.transpose(1, 2)).transpose(1, 2)
            elif site.kind in ("q", "k") and value.ndim == 3 and model.has_wide_norm(site):
                result = visit(site, value.unflatten(2, (-1, model.config.attention(site.layer).d_head))).flatten(2)
            elif model.has_gate_beside(site):
                heads = model.config.attention(site.layer).n_heads
                queries, gates = value.flatten(2).unflatten(2, (heads, 2, -1)).unbind(3)
                result = torch.stack([visit(site, queries), gates], dim=3).reshape(value.shape)
            elif (scale := model.scale_after_hook(site)) != 1:
                result = value + (visit(site, value * scale) - value * scale) / scale
            else:
                result = visit(site, value)
            return None if result.data_ptr() == value.data_ptr() else result

        return function

    def forget(point: Any, handle: Any) -> None:
        point.fwd_hooks[:] = [other for other in point.fwd_hooks if other is not handle]

    with ExitStack() as stack:
        for hook in hooks:
            point = hook_point(model, hook.site)
            # Permanent, so that the clean-up at the end of the user's own run_with_cache leaves it in place.
            point.add_hook(function_for(hook.site, hook.callback), is_permanent=True)
            stack.callback(forget, point, point.fwd_hooks[-1])
            stack.enter_context(in_order(point.fwd_hooks[-1].hook, hook.last))
        for site in in_mixtures:
            stack.enter_context(experts_changed(model.experts_module(site.layer), site, partial(by_row, site)))
        yield


@contextmanager
def evaluating(model: Model, gradients: bool = False) -> Iterator[None]:
    """No dropout, no gradients unless they are asked for, and every module's mode put back afterwards."""
    training = [module for module in model.torch_modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.set_grad_enabled(gradients):
            yield
    finally:
        for module in training:
            module.training = True


def scored_logits(model: Model, feed: Feed, *, narrow: bool, gradients: bool = False) -> Tensor:
    """`[row, answer, token]`. With `narrow`, the unembedding is handed only the scored positions."""
    if model.config.architecture == "classifier":
        return call(model, feed, gradients)[:, None]
    narrowed = False

    def keep_scored(module: torch.nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        nonlocal narrowed
        if OWN_FEED.get() is not feed:  # another thread is calling the model
            return None
        narrowed = bool(inputs) and inputs[0].shape[:-1] == feed.tokens.shape
        return (at_positions(inputs[0], feed.scored), *inputs[1:]) if narrowed else None

    with turn(model.inner), ExitStack() as stack:
        if narrow and isinstance(unembed := getattr(model.module, "unembed", None), torch.nn.Module):
            stack.enter_context(unembed.register_forward_pre_hook(keep_scored))
        logits = call(model, feed, gradients)
    return logits if narrowed else at_positions(logits, feed.scored)


def call(model: Model, feed: Feed, gradients: bool = False) -> Tensor:
    """The model's own forward pass."""
    with turn(model.inner), _announced(feed), evaluating(model, gradients):
        return model.forward(feed)


@contextmanager
def _announced(feed: Feed) -> Iterator[None]:
    token = OWN_FEED.set(feed)
    try:
        yield
    finally:
        OWN_FEED.reset(token)


@contextmanager
def probing() -> Iterator[None]:
    token = PROBING.set(True)
    try:
        yield
    finally:
        PROBING.reset(token)
