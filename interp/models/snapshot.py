"""Whether a model is still as it was, so that what was found out about it need not be found out again."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import nn

from interp.models.turns import turn

_KNOWN_CODE = ("torch.", "transformers.", "accelerate.", "transformer_lens.", "interp.")
_PLAIN = (bool, int, float, str, type(None))


def snapshot_of(root: nn.Module) -> list[object] | None:
    """Changes with any module, setting, hook or weight. None if it has code of the user's, which could do anything.

    A write through a tensor's `.data` does not show, so never let this vouch for a copy of a weight.
    """
    with turn(root):
        return _snapshot(root)


def is_users_code(code: Any) -> bool:
    return not str(getattr(getattr(code, "func", code), "__module__", "")).startswith(_KNOWN_CODE)


def _snapshot(root: nn.Module) -> list[object] | None:
    found: list[object] = []
    for module in root.modules():
        own = vars(module)
        code = [type(module), type(module).forward, *_overrides(module)]
        if any(is_users_code(each) for each in code):
            return None
        settings = [item for item in own.items() if type(item[1]) in _PLAIN and item[0][0] != "_"]
        tensors = [each for each in chain(own["_parameters"].values(), own["_buffers"].values()) if each is not None]
        versions = [(each.data_ptr(), each.dtype, each.is_inference() or each._version) for each in tensors]
        found += [id(module), [id(each) for each in code], settings, versions]
    return found


def _overrides(module: nn.Module) -> Iterator[Any]:
    yield from chain(module._forward_hooks.values(), module._forward_pre_hooks.values())
    if "forward" in vars(module):
        yield vars(module)["forward"]
