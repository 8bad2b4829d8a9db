"""The product with a weight matrix, by the fastest exact kernel for the processor. No copy of a weight is kept.

On AMD processors with AVX-512, oneDNN is faster than torch's default. Its entry point in torch is private, so only
`_onednn` names it, and the public kernel is used if it does not work.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from interp.models.precision import HALF, widened_linear
from interp.models.spread import where_the_weight_is

_WORTH_REROUTING = 256
"""Below this `d_model`, intercepting every torch call costs more than oneDNN saves."""
_WORTH_TRANSPOSING = 1536
"""Tokens. oneDNN is slower by about a fifth on a weight that is stored as `[in, out]`, as GPT-2's are."""
_WORTH_DIFFERENTIATING = 500_000
"""On a weight with fewer numbers, the transposing in a backward pass costs more than oneDNN saves."""
_STRIP = 64


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias`."""
    if weight.device != x.device:
        return where_the_weight_is(linear, x, weight, bias)
    if weight.dtype in HALF:
        return widened_linear(x, weight, bias, linear)
    if _default_skips_avx512() and _is_ordinary(x, weight, bias) and (multiply := _onednn()):
        if torch.is_grad_enabled():
            large = weight.numel() >= _WORTH_DIFFERENTIATING
            return _Differentiated.apply(x, weight, bias) if large else functional.linear(x, weight, bias)
        few = x.numel() < _WORTH_TRANSPOSING * x.shape[-1]
        dense = weight if few and weight.T.is_contiguous() else _by_rows(weight)
        return multiply(x.contiguous(), dense, bias, "none", [], "")
    return functional.linear(x, weight, bias)


class _Differentiated(torch.autograd.Function):
    """oneDNN's product has no gradient of its own, but each of the gradients is such a product."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x if context.needs_input_grad[1] else None, weight)
        return linear(x, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (gradient,), wanted = context.saved_tensors, gradients, context.needs_input_grad
        rows = gradient.reshape(-1, len(weight))
        return (
            linear(gradient, weight.T, None) if wanted[0] else None,
            _outer(rows, x.reshape(len(rows), -1)) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )


def _outer(a: Tensor, b: Tensor) -> Tensor:
    """`a.T @ b`. One of the two must be transposed in memory, so it is the narrower."""
    return linear(_by_rows(a.T), b.T, None) if a.shape[1] <= b.shape[1] else _outer(b, a).T


def rerouted_products(width: int) -> AbstractContextManager[object]:
    """A context in which a model's own linear layers use oneDNN, if that is faster."""
    gains = width >= _WORTH_REROUTING and _default_skips_avx512() and _onednn()
    return _Rerouted() if gains else nullcontext()


class _Rerouted(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands: tuple[Any, ...] = ()
        if func is functional.linear and len(args) in (2, 3):
            operands = (*args, None)[:3]
        elif func is torch.addmm and len(args) == 3 and args[1].ndim == args[2].ndim == 2:
            operands = args[1], args[2].T, args[0]
        if operands and not types and not kwargs and not torch.is_grad_enabled() and _is_ordinary(*operands):
            return linear(*operands)
        return func(*args, **(kwargs or {}))


def _is_ordinary(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether oneDNN can do this product: it supports no broadcasting, strided bias or autocast."""
    tensors = (x, weight) if bias is None else (x, weight, bias)
    return (
        all(t.is_cpu and t.dtype == torch.float32 and t.layout == torch.strided and t.numel() for t in tensors)
        and x.ndim >= weight.ndim == 2
        and x.shape[-1] == weight.shape[1]
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
        and not torch.is_autocast_enabled("cpu")
    )


def _by_rows(weight: Tensor) -> Tensor:
    """A faster `weight.contiguous()`. torch transposes a whole matrix on one thread, with many cache misses."""
    if weight.is_contiguous() or len(weight) % _STRIP:
        return weight.contiguous()
    return weight.unflatten(0, (-1, _STRIP)).mT.contiguous().mT.contiguous().flatten(0, 1)


@cache
def _onednn() -> Callable[..., Tensor] | None:
    """oneDNN's product with a weight, if it works."""
    # oneDNN and torch each keep 1,024 kernels, one for each shape. A sweep's shapes seldom recur, and so many small
    # lasting blocks among its large passing ones fragment the heap by gigabytes. Both read these on first use.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "32")
    try:
        multiply, ones = torch.ops.mkldnn._linear_pointwise, torch.ones(2, 2, dtype=torch.float32, device="cpu")
        multiply(ones, ones, ones[0], "none", [], "")
    except (AttributeError, RuntimeError, TypeError):
        return None
    return multiply


@cache
def _default_skips_avx512() -> bool:
    """MKL, the default on x86, uses AVX-512 only on Intel. Without AVX-512, oneDNN is no faster."""
    found: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # older releases of torch lack it
    return bool(found.get("avx512_f")) and "AMD" in found.get("cpu_name", "")
