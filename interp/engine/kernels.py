"""The fastest exact matrix products that this machine has, and a rough one for screening.

oneDNN outruns torch's default on AMD processors. Its entry points in torch are private, so `_onednn` is the only
place that knows them, and any failure of theirs falls back on the public kernel.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Linear = Callable[[Tensor], Tensor]
Kernel = Callable[[Tensor, Tensor | None], Linear]
"""From a weight `[out, in]` and a bias, `x @ weight.T + bias` as a function of `x`."""

_WORTH_PACKING = 8
"""Tokens. A matrix that never meets more, such as an unembedding that is only checked, is not copied."""
_WORTH_REROUTING = 256
"""A model's width. Below it, looking at every call to torch costs what the products gain."""
_STRIP = 64


def plain_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    return partial(functional.linear, weight=weight, bias=bias)


def prepared_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """For a weight that will neither change nor need a gradient. oneDNN keeps a packed copy of it."""
    plain = plain_linear(weight, bias)
    if weight.device.type != "cpu" or weight.dtype != torch.float32 or not _onednn():
        return plain
    pack, multiply = _onednn()
    packed, offset = cache(lambda: pack(_by_rows(weight), 512)), None if bias is None else bias.contiguous()

    def product(x: Tensor) -> Tensor:
        if x.numel() < _WORTH_PACKING * x.shape[-1]:
            return plain(x)
        return multiply(x.contiguous(), packed(), offset, "none", [], "")

    return product


def rough_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """The same in bfloat16. Only the product is rounded: what goes in and comes out keeps its type."""
    low = _by_rows(weight).bfloat16()
    return lambda x: functional.linear(x.bfloat16(), low).to(x.dtype).add_(0 if bias is None else bias)


def rerouted_products(width: int) -> AbstractContextManager[object]:
    """A context in which a model's own linear layers use oneDNN, where that is quicker. No copy is kept."""
    gains = width >= _WORTH_REROUTING and _default_skips_avx512() and _onednn()
    return _Rerouted() if gains else nullcontext()


class _Rerouted(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands: tuple[Any, ...] = ()
        if func is functional.linear and len(args) in (2, 3):
            operands = (*args, None)[:3]
        elif func is torch.addmm and len(args) == 3 and args[1].ndim == args[2].ndim == 2:
            operands = args[1], args[2].T, args[0]
        if operands and not types and not kwargs and _is_ordinary(*operands):
            x, weight, bias = operands
            dense = weight if weight.is_contiguous() or weight.T.is_contiguous() else weight.clone()
            return _onednn()[1](x.contiguous(), dense, bias, "none", [], "")
        return func(*args, **(kwargs or {}))


def _is_ordinary(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """oneDNN does not broadcast, follow the stride of a bias, keep gradients or obey autocast."""
    tensors = (x, weight) if bias is None else (x, weight, bias)
    return (
        all(t.is_cpu and t.dtype == torch.float32 and t.layout == torch.strided and t.numel() for t in tensors)
        and x.ndim >= weight.ndim == 2
        and x.shape[-1] == weight.shape[1]
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    )


def _by_rows(weight: Tensor) -> Tensor:
    """`weight.contiguous()`. torch transposes on one thread and against the cache, unless it is given strips."""
    if weight.is_contiguous() or len(weight) % _STRIP:
        return weight.contiguous()
    return weight.unflatten(0, (-1, _STRIP)).mT.contiguous().mT.contiguous().flatten(0, 1)


@cache
def _onednn() -> tuple[Callable[..., Tensor], ...]:
    """What packs a weight and what multiplies by one, or nothing unless both work."""
    try:
        pack, multiply = torch.ops.mkldnn._reorder_linear_weight, torch.ops.mkldnn._linear_pointwise
        ones = torch.ones(2, 2, dtype=torch.float32, device="cpu")
        for weight in (ones, pack(ones, 512)):
            multiply(ones, weight, ones[0], "none", [], "")
    except (AttributeError, RuntimeError, TypeError):
        return ()
    return pack, multiply


@cache
def _default_skips_avx512() -> bool:
    """MKL, the default on x86, uses AVX-512 on Intel's processors alone. With AVX2, unpacked oneDNN is no quicker."""
    found: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # older releases of torch lack it
    return bool(found.get("avx512_f")) and "AMD" in found.get("cpu_name", "")
