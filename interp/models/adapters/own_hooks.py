"""Edits on the user's own Hugging Face model, as plain torch hooks on its own modules."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from interp.models.adapters.calls import replaced
from interp.models.adapters.copies import shallow_copy
from interp.models.adapters.taps import Tap, Taps, not_found
from interp.models.adapters.wrapping import widen_arithmetic
from interp.models.config import Config
from interp.models.expert_hooks import experts_changed
from interp.models.feed import Feed
from interp.models.hooks import Callback, Hook, attached, call, in_order, without_middles
from interp.models.model import Model
from interp.models.our_hook import OurHook
from interp.models.precision import widened
from interp.models.sites import HEAD_KINDS, MIXTURE_KINDS, Site
from interp.models.tokens import lengths

Change = Callable[[Tensor], Tensor]

_SOFTMAX = (nn.functional.softmax, torch.softmax, Tensor.softmax)
_PATTERN_CHANGES: WeakKeyDictionary[nn.Module, list[Change]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class OwnHooks:
    """How to reach some sites of one model."""

    config: Config
    watched: Collection[Site]
    taps: dict[Site, Tap]

    @classmethod
    def of(cls, given: Any, twin: Model, watched: Collection[Site]) -> "OwnHooks":
        """They are checked to read and change what the twin's hook points do."""
        config = twin.config
        hooked = {hook.site for hook in without_middles(config, watched, _unchanged)}
        taps = Taps(given, twin)
        hooks = cls(config, watched, {site: taps.of(site) for site in hooked | _block_inputs(watched)})
        if watched:
            _check(hooks, given, twin)
        return hooks

    @contextmanager
    def on(self, model: Any, callback: Callback) -> Iterator[None]:
        """Call back at the sites, after the hooks that the model has now."""
        hooks = without_middles(self.config, self.watched, callback)
        hooks += [Hook(site, _unchanged) for site in _block_inputs(self.watched)]
        rows = 0
        home = model.device

        def visit(hook: Hook, value: Tensor) -> Tensor:
            nonlocal rows
            if value.device != home:  # the model is spread, and edits are worked out on its first device
                return visit(hook, value.to(home)).to(value.device)
            if value.ndim == 2:  # OPT's MLP, and experts, take all the rows of their block as one
                return visit(hook, value.unflatten(0, (rows, -1))).flatten(0, 1)
            rows = len(value)
            site = hook.site
            if site.kind == "pattern":
                return hook.callback(site, value.transpose(1, 2)).transpose(1, 2)
            if site.kind in HEAD_KINDS and value.ndim == 3:
                attention = self.config.attention(site.layer)
                heads = (attention.n_heads, -1) if site.kind in ("q", "z") else (-1, attention.d_head)
                return hook.callback(site, value.unflatten(2, heads)).flatten(2)
            return hook.callback(site, value)

        with ExitStack() as stack:
            if any(site.kind == "pattern" for site in self.taps):
                stack.enter_context(_eager_attention(model))
            for hook in hooks:
                stack.enter_context(_tapped(model, self.taps[hook.site], hook, partial(visit, hook)))
            yield


def _unchanged(_: Site, value: Tensor) -> Tensor:
    return value


def _block_inputs(watched: Collection[Site]) -> set[Site]:
    """They show how many rows an MLP is given."""
    return {site.at("resid_pre") for site in watched if site.kind in ("neurons", "mlp_out", *MIXTURE_KINDS)}


@contextmanager
def _tapped(model: nn.Module, tap: Tap, hook: Hook, visit: Change) -> Iterator[None]:
    module = model.get_submodule(tap.path)
    change = partial(_changed, tap, visit)
    if tap.side == "softmax":
        with _pattern_changed(module, hook.site, change):
            yield
    elif tap.side == "experts":
        with experts_changed(module, hook.site, change):
            yield
    elif tap.side == "input":
        handle = module.register_forward_pre_hook(OurHook(partial(_at_input, change)), with_kwargs=True)
        with in_order(handle, hook.last):
            yield
    else:
        handle = module.register_forward_hook(OurHook(partial(_at_output, change)))
        with in_order(handle, hook.last), _captured_last(module):
            yield


def _changed(tap: Tap, change: Change, tensor: Tensor) -> Tensor:
    """The edit itself is worked out in at least float32, as in an analysis."""
    if tap.columns is not None:
        columns = tap.columns.to(tensor.device)
        return tensor.index_copy(-1, columns, change(widened(tensor[..., columns])).to(tensor.dtype))
    if tap.scale != 1:
        written = widened(tensor) * tap.scale
        return (tensor + (change(written) - written) / tap.scale).to(tensor.dtype)
    return change(widened(tensor)).to(tensor.dtype)


def _at_input(change: Change, _: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if arguments:
        return (change(arguments[0]), *arguments[1:]), keywords
    return arguments, keywords | {"hidden_states": change(keywords["hidden_states"])}


def _at_output(change: Change, _: nn.Module, arguments: tuple[Any, ...], output: Any) -> Any:
    if isinstance(output, Tensor):
        return change(output)
    return type(output)((change(output[0]), *output[1:]))


@contextmanager
def _pattern_changed(attention: nn.Module, site: Site, change: Change) -> Iterator[None]:
    """A pattern is no module's input or output, so it is caught as it is computed."""
    changes = _PATTERN_CHANGES.setdefault(attention, [])

    def change_in_order(pattern: Tensor) -> Tensor:
        for each in changes:
            pattern = each(pattern)
        return pattern

    def forward(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        with _PatternCatcher(change_in_order, has_sink=hasattr(attention, "sinks")) as catcher:
            output = original(*arguments, **keywords)
        if not catcher.caught:
            raise not_found(site)
        return output

    with ExitStack() as stack:
        if not changes:  # the outermost of nested edits catches for all
            stack.enter_context(replaced(attention, "forward", forward))
        changes.append(change)
        stack.callback(changes.remove, change)
        yield


class _PatternCatcher(TorchFunctionMode):
    def __init__(self, change: Change, has_sink: bool) -> None:
        super().__init__()
        self.change = change
        self.has_sink = has_sink
        self.caught = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in _SOFTMAX or result.ndim != 4:
            return result
        self.caught = True
        if self.has_sink:  # gpt-oss has one more column, which stands for no token
            return torch.cat([self.change(result[..., :-1]), result[..., -1:]], dim=-1)
        return self.change(result)


@contextmanager
def _eager_attention(model: nn.Module) -> Iterator[None]:
    """Fused attention never forms a pattern. Each part of a model may have a config of its own."""
    name = "_attn_implementation_internal"
    configs = [vars(module).get("config") for module in model.modules()]
    before = [(config, getattr(config, name)) for config in configs if hasattr(config, name)]
    try:
        for config, _ in before:
            setattr(config, name, "eager")
        yield
    finally:
        for config, implementation in before:
            setattr(config, name, implementation)


@contextmanager
def _captured_last(module: nn.Module) -> Iterator[None]:
    """Transformers leaves hooks behind for `output_hidden_states`. They must see the edit, however old they are."""
    hooks: Any = module._forward_hooks
    order = list(hooks)
    for key in order:
        if getattr(hooks[key], "__module__", None) == "transformers.utils.output_capturing":
            hooks.move_to_end(key)
    try:
        yield
    finally:
        for key in reversed(order):
            if key in hooks:
                hooks.move_to_end(key, last=False)


@torch.no_grad()
def _check(hooks: OwnHooks, given: Any, twin: Model) -> None:
    """Disturb every site alike in the twin and in a plain copy. The user's own hooks see neither pass."""
    config = hooks.config
    tokens = torch.tensor([[3, 4, 5], [6, 7, 8]], device=given.device) % config.d_vocab
    source = tokens.flip(1) if config.has_encoder else None
    expected: dict[Site, Tensor] = {}
    found: dict[Site, Tensor] = {}

    def disturb(seen: dict[Site, Tensor], site: Site, value: Tensor) -> Tensor:
        seen[site] = value.clone()
        ripple = torch.arange(value.numel(), device=value.device).view(value.shape).cos()
        return value * (1 + 0.2 * ripple)

    with attached(twin, hooks.watched, partial(disturb, expected)):
        expected_logits = call(twin, Feed(tokens, tokens, lengths(tokens), source))
    plain, _ = shallow_copy(given)
    widen_arithmetic(plain)
    with hooks.on(plain, partial(disturb, found)):
        output = plain(tokens) if source is None else plain(source, decoder_input_ids=tokens)
    for site in (*expected, *hooks.watched):
        if site not in found or site not in expected or not _agree(found[site], expected[site]):
            raise not_found(site)
    if not _agree(output.logits, expected_logits):
        raise not_found(next(iter(expected)))


def _agree(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and bool((found - expected).norm() <= 2e-3 * expected.norm())
