"""Kernels for linear layers: the fastest exact one for the processor, and a bfloat16 one for screening.

On AMD processors oneDNN is faster than torch's default. Its entry points in torch are private, so only `_onednn` names
them, and the public kernel is used if they do not work.
"""

import os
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
"""Takes a weight `[out, in]` and a bias, and returns the function `x -> x @ weight.T + bias`."""

_WORTH_PACKING = 8
"""A weight is packed the first time that it multiplies this many tokens, so one that is barely used is never copied."""
_WORTH_REROUTING = 256
"""Below this `d_model`, intercepting every torch call costs more than oneDNN saves."""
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


def bfloat16_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """Multiply in bfloat16. The bias is added, and the result returned, in the input's dtype."""
    low = _by_rows(weight).bfloat16()
    return lambda x: functional.linear(x.bfloat16(), low).to(x.dtype).add_(0 if bias is None else bias)


def rerouted_products(width: int) -> AbstractContextManager[object]:
    """A context in which a model's own linear layers use oneDNN, if that is faster. Weights are not packed."""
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
    """Whether oneDNN can do this product: it supports no broadcasting, strided bias, gradients or autocast."""
    tensors = (x, weight) if bias is None else (x, weight, bias)
    return (
        all(t.is_cpu and t.dtype == torch.float32 and t.layout == torch.strided and t.numel() for t in tensors)
        and x.ndim >= weight.ndim == 2
        and x.shape[-1] == weight.shape[1]
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    )


def _by_rows(weight: Tensor) -> Tensor:
    """A faster `weight.contiguous()`. torch transposes a whole matrix on one thread, with many cache misses."""
    if weight.is_contiguous() or len(weight) % _STRIP:
        return weight.contiguous()
    return weight.unflatten(0, (-1, _STRIP)).mT.contiguous().mT.contiguous().flatten(0, 1)


@cache
def _onednn() -> tuple[Callable[..., Tensor], ...]:
    """oneDNN's functions to pack a weight and to multiply by one, or an empty tuple if either fails."""
    # oneDNN and torch each keep 1,024 kernels, one for each shape. A sweep's shapes seldom recur, and so many small
    # lasting blocks among its large passing ones fragment the heap by gigabytes. Both read these on first use.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "32")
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
    """MKL, the default on x86, uses AVX-512 only on Intel. Without AVX-512, unpacked oneDNN is no faster."""
    found: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # older releases of torch lack it
    return bool(found.get("avx512_f")) and "AMD" in found.get("cpu_name", "")
