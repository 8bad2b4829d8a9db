"""Torch hooks for a router's weights and for single experts' outputs, which are no module's input or output.

Transformers keeps a layer's experts in one module, which takes the tokens, the experts chosen for each and their
weights. So the routing is changed in its arguments, and an expert's share of its output is found by running that alone.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from interp.models.our_hook import OurHook
from interp.models.precision import widened
from interp.models.sites import Site

Change = Callable[[Tensor], Tensor]
"""Of `[token, feature]`, with all rows as one."""
_Changes = list[tuple[Site, Change]]

_CHANGES: WeakKeyDictionary[nn.Module, _Changes] = WeakKeyDictionary()


def experts_in(block: nn.Module) -> Any:
    """The module that holds the block's experts, if it has Transformers's usual interface; else None."""
    return next((module for module in block.modules() if {"is_transposed", "num_experts"} <= vars(module).keys()), None)


@contextmanager
def experts_changed(experts: nn.Module, site: Site, change: Change) -> Iterator[None]:
    """One pair of hooks makes all the changes, so that each of several nested ones sees what the last has left."""
    changes = _CHANGES.setdefault(experts, [])
    with ExitStack() as stack:
        if not changes:
            stack.enter_context(experts.register_forward_pre_hook(OurHook(partial(_rerouted, changes))))
            stack.enter_context(experts.register_forward_hook(OurHook(partial(_with_outputs_changed, changes))))
        changes.append((site, change))
        stack.callback(changes.remove, (site, change))
        yield


def _in_turn(changes: _Changes, site: Site, value: Tensor) -> Tensor:
    for changed, change in changes:
        if changed == site:
            value = change(value)
    return value


def _rerouted(changes: _Changes, experts: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
    router = next((site for site, _ in changes if site.kind == "router"), None)
    if router is None or len(arguments) != 3:
        return None
    x, chosen, weights = arguments
    before = widened(weights.new_zeros(len(x), experts.num_experts).scatter(1, chosen, weights))
    after = _in_turn(changes, router, before)
    if after.data_ptr() == before.data_ptr():
        return None
    most = int(after.count_nonzero(1).max().clamp(min=1))
    chosen = after.abs().topk(most).indices
    return x, chosen, after.gather(1, chosen).to(weights.dtype)


def _with_outputs_changed(changes: _Changes, experts: Any, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
    if len(arguments) != 3:
        return output
    x, chosen, weights = arguments
    total = widened(output)
    for site in dict.fromkeys(site for site, _ in changes if site.kind == "expert"):
        assert site.expert is not None
        token, slot = (chosen == site.expert).nonzero().T
        own = torch.zeros_like(total)
        if len(token):
            written = experts.forward(x[token], chosen[token, slot, None], weights[token, slot, None])
            own = own.index_copy(0, token, widened(written))
        total = total + (_in_turn(changes, site, own) - own)
    return total.to(output.dtype)
