"""Which hook each site is, and running a model with ours attached."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from threading import get_ident
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from interp.errors import InputError
from interp.models.config import Config
from interp.models.feed import Feed
from interp.models.lens import Model, is_bridge
from interp.models.rotary import rows_rotated_as_if_alone
from interp.models.sites import Component, Kind, Site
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
    "resid_post": "hook_resid_post",
}

OWN_FEED: ContextVar[Feed | None] = ContextVar("own_feed", default=None)
"""What Headwise itself is running the model on, if it is. The hooks of `edited` then need not work it out."""
PROBING = ContextVar("probing", default=False)
"""Whether Headwise is finding out what the model's hooks can do. The hooks of `edited` then stand aside."""
_LAST: set[int] = set()
"""The ids of the torch hooks now in place that must come last."""


def hook_names(site: Site) -> tuple[str, ...]:
    """What a site's hook may be called: first as in version 3, then as in a bridged encoder-decoder."""
    hook = HOOKS[site.kind]
    if site.stack == "cross":
        hook = hook.replace("attn", "cross_attn")
    name = f"{block_name(site)}.{hook}"
    if not site.stack:
        return (name,)
    if site.stack == "dec":
        hook = hook.replace("attn.", "self_attn.")
    return name, f"{block_name(site).replace('.', '_blocks.')}.{hook}"


def has_wide_norm(model: Model, site: Site) -> bool:
    """Whether one norm spans all heads' queries or keys, as in OLMo 2. Before it, an edit to one head moves all."""
    if site.kind not in ("q", "k") or site.stack or isinstance(model.cfg, Config):
        return False
    norm = getattr(getattr(model.blocks[site.layer], "attn", None), f"{site.kind}_norm", None)
    gain = getattr(norm, "weight" if is_bridge(model) else "w", None)
    return isinstance(gain, Tensor) and gain.ndim == 1 and len(gain) > model.cfg.d_head


def _after_norm(site: Site) -> tuple[str, ...]:
    """Version 3's own models have no hook until after the rotation, which treats each head alone."""
    return tuple(f"{block_name(site)}.attn.{hook}" for hook in (f"hook_{site.kind}_normed", f"hook_rot_{site.kind}"))


def is_mixture(model: Model, site: Site) -> bool:
    """On a bridge's mixture of experts, the hook of the neurons is only another name for that of the output."""
    points = model.hook_dict
    return any(points[n] is points.get(n.replace("hook_post", "hook_out")) for n in hook_names(site) if n in points)


def has_user_hooks(model: Model) -> bool:
    """A bridge hangs torch hooks of its own on the modules that it wraps, so there only hook points count."""
    with turn(model):
        modules = model.hook_dict.values() if is_bridge(model) else model.modules()
        return any(module._forward_hooks or module._forward_pre_hooks for module in modules)


def hook_point(model: Model, site: Site, points: Mapping[str, Any]) -> Any:
    """`points` is the model's `hook_dict`, which a bridge makes anew each time."""
    names = _after_norm(site) if has_wide_norm(model, site) else hook_names(site)
    for name in names:
        if name in points:
            return points[name]
    raise InputError(f"this model has no hook for {Component(site)} ({names[-1]})")


@dataclass(frozen=True)
class Hook:
    site: Site
    callback: Callback
    last: bool = False
    """Whether it must follow every other hook of ours at its site, even one that is added later."""


def without_middles(watched: Iterable[Site], callback: Callback) -> list[Hook]:
    """For a model in which no hook can change `resid_mid`.

    On a bridge, a tensor returned at hook_resid_mid reaches only the MLP. The same change to attn_out reaches all.
    """
    entering: dict[Site, Tensor] = {}

    def remember(site: Site, value: Tensor) -> Tensor:
        entering[site] = value
        return value

    def change(site: Site, value: Tensor) -> Tensor:
        stream = entering.pop(site.at("resid_pre")) + value
        return value + (callback(site.at("resid_mid"), stream) - stream)

    hooks = []
    for site in set(watched):
        if site.kind == "resid_mid":
            hooks.append(Hook(site.at("resid_pre"), remember, last=True))
            hooks.append(Hook(site.at("attn_out"), change, last=True))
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
    with turn(model), hooked(model, watched, callback, thread=get_ident()):
        yield


@contextmanager
def hooked(model: Model, watched: Iterable[Site], callback: Callback, thread: int | None = None) -> Iterator[None]:
    """Call back at some sites, after the user's own hooks. Whatever happens, only ours are removed at the end."""
    hooks = without_middles(watched, callback) if is_bridge(model) else [Hook(site, callback) for site in set(watched)]

    def function_for(site: Site, visit: Callback) -> Callable[..., Tensor | None]:
        def function(value: Tensor, hook: Any) -> Tensor | None:
            if thread not in (None, get_ident()):
                return None
            if site.kind == "pattern":
                result = visit(site, value.transpose(1, 2)).transpose(1, 2)
            elif site.kind in ("q", "k") and value.ndim == 3 and has_wide_norm(model, site):
                result = visit(site, value.unflatten(2, (-1, model.cfg.d_head))).flatten(2)
            else:
                result = visit(site, value)
            return None if result.data_ptr() == value.data_ptr() else result

        return function

    def forget(point: Any, handle: Any) -> None:
        point.fwd_hooks[:] = [other for other in point.fwd_hooks if other is not handle]

    with ExitStack() as stack:
        points = model.hook_dict
        for hook in hooks:
            point = hook_point(model, hook.site, points)
            # Permanent, so that the clean-up at the end of the user's own run_with_cache leaves it in place.
            point.add_hook(function_for(hook.site, hook.callback), is_permanent=True)
            stack.callback(forget, point, point.fwd_hooks[-1])
            stack.enter_context(in_order(point.fwd_hooks[-1].hook, hook.last))
        yield


@contextmanager
def evaluating(model: Model, gradients: bool = False) -> Iterator[None]:
    """No dropout, no gradients unless they are asked for, and every module's mode put back afterwards."""
    modules = [*model.modules(), *(model.original_model.modules() if is_bridge(model) else ())]
    training = [module for module in modules if module.training]
    try:
        for module in training:
            module.training = False
        with torch.set_grad_enabled(gradients):
            yield
    finally:
        for module in training:
            module.training = True


def scored_logits(model: Model, config: Config, feed: Feed, *, narrow: bool, gradients: bool = False) -> Tensor:
    """`[row, answer, token]`. With `narrow`, the unembedding is handed only the scored positions."""
    if config.architecture == "classifier":
        return call(model, config, feed, gradients)[:, None]
    narrowed = False

    def keep_scored(module: torch.nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        nonlocal narrowed
        if OWN_FEED.get() is not feed:  # another thread is calling the model
            return None
        narrowed = bool(inputs) and inputs[0].shape[:-1] == feed.tokens.shape
        return (at_positions(inputs[0], feed.scored), *inputs[1:]) if narrowed else None

    with turn(model), ExitStack() as stack:
        if narrow and isinstance(unembed := getattr(model, "unembed", None), torch.nn.Module):
            stack.enter_context(unembed.register_forward_pre_hook(keep_scored))
        logits = call(model, config, feed, gradients)
    return logits if narrowed else at_positions(logits, feed.scored)


def call(model: Model, config: Config, feed: Feed, gradients: bool = False) -> Tensor:
    """The model's own forward pass. Padding goes in as token 0, where no real token can see it."""
    tokens = feed.tokens.clamp(min=0)
    with turn(model), _announced(feed), evaluating(model, gradients), rows_rotated_as_if_alone(model, feed.tokens):
        if feed.source is None:
            return model(tokens)
        if is_bridge(model):
            return model(feed.source, decoder_input_ids=tokens)
        if isinstance(model.cfg, Config):
            return model(feed.source, tokens)
        return model(feed.source, tokens, one_zero_attention_mask=torch.ones_like(feed.source))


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
