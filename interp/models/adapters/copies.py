"""A copy of a Hugging Face model that has modules of its own and the same tensors."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

from torch import nn

from interp.errors import InputError
from interp.models.merging import adapter_layers, merge_adapters
from interp.models.our_hook import OurHook
from interp.models.snapshot import is_users_code


@dataclass(eq=False)
class SharedHook:
    """A hook of the user's, on a copy. It is their own callable, and is handed their own module."""

    hook: Callable[..., Any]
    module: nn.Module
    path: str
    calls: int = 0
    has_replaced: bool = False

    def __call__(self, _: nn.Module, *arguments: Any) -> Any:
        result = self.hook(self.module, *arguments)
        self.calls += 1
        self.has_replaced |= result is not None
        return result


def has_hooks(given: nn.Module) -> bool:
    """Whether any is the user's. Torch and Transformers keep some of their own."""
    tables = (table for module in given.modules() for table in _hook_tables(module))
    return any(is_users_code(hook) for table in tables for hook in table.values())


def shallow_copy(given: Any, *, users_hooks: bool = False) -> tuple[Any, list[SharedHook]]:
    """In evaluation mode, with eager attention, and with any adapters merged. Also the user's hooks that it has."""
    kept = chain(given.parameters(), given.buffers(), [getattr(given, "tokenizer", None)])
    memo: dict[int, Any] = {id(each): each for each in kept}
    shared = []
    for path, module in given.named_modules():
        for table in (module._backward_hooks, module._backward_pre_hooks):
            memo[id(table)] = OrderedDict(table if users_hooks else ())
        for table in _hook_tables(module):
            memo[id(table)] = copied = OrderedDict[int, Any]()
            for key, hook in table.items():
                if not is_users_code(hook) and not isinstance(hook, OurHook):
                    copied[key] = hook
                elif is_users_code(hook) and users_hooks:
                    copied[key] = SharedHook(hook, module, path)
                    shared.append(copied[key])
    made = copy.deepcopy(given, memo)
    for module in made.modules():
        if hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable"):  # compiled, and tied to the original
            del module.forward
    _refuse_hooks_in_adapters(made, shared)
    merge_adapters(made)
    made.set_attn_implementation("eager")
    if made.device.type == "cuda" and getattr(made, "use_kernels", False) and hasattr(made, "reset_kernels"):
        made.reset_kernels()  # those from the hub would compute in the weights' precision
    return made.eval(), shared


def _refuse_hooks_in_adapters(model: nn.Module, hooks: list[SharedHook]) -> None:
    insides = tuple(f"{path}." for path, _ in adapter_layers(model))
    for hook in hooks:
        if hook.path.startswith(insides):
            raise InputError(
                f"an adapter is merged for an analysis, which would leave out your hook on {hook.path}; put it on the "
                "adapted layer as a whole, or remove it"
            )


def _hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks
