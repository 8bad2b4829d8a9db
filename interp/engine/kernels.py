"""The fastest exact matrix products that this machine has, and a rough one for screening.

oneDNN outruns torch's default on AMD processors. Its entry points in torch are private, so `_onednn` is the only
place that knows them, and any failure of theirs falls back on the public kernel.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Linear = Callable[[Tensor], Tensor]
Kernel = Callable[[Tensor, Tensor | None], Linear]
"""From a weight `[out, in]` and a bias, `x @ weight.T + bias` as a function of `x`."""

_WORTH_PACKING = 8
"""Tokens. A matrix that never meets more, such as an unembedding that is only checked, is not copied."""
_STRIP = 64


def plain_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    return partial(functional.linear, weight=weight, bias=bias)


def prepared_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """For a weight that will neither change nor need a gradient. oneDNN keeps a packed copy of it."""
    plain = plain_linear(weight, bias)
    if not _suits_onednn(weight):
        return plain
    packed = cache(lambda: _onednn()[0](_by_rows(weight), 512))
    offset = None if bias is None else bias.contiguous()
    return lambda x: plain(x) if x.numel() < _WORTH_PACKING * x.shape[-1] else _product(x, packed(), offset)


def rough_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """The same in bfloat16. Only the product is rounded: what goes in and comes out keeps its type."""
    low = _by_rows(weight).bfloat16()
    return lambda x: functional.linear(x.bfloat16(), low).to(x.dtype).add_(0 if bias is None else bias)


def trained_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """With gradients. Unpacked, oneDNN gains only where torch's default leaves half of each register idle."""
    if _default_skips_avx512() and _suits_onednn(weight):
        return lambda x: _OneDnnLinear.apply(x, weight, bias)
    return plain_linear(weight, bias)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x, weight)
        return _product(x, weight.contiguous(), bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The weight's own gradient is left to the default: transposing both activations would cost the gain."""
        x, weight = context.saved_tensors
        by_token = gradient.flatten(0, -2)
        of_bias = by_token.sum(0) if context.needs_input_grad[2] else None
        return _product(gradient, _by_rows(weight.T), None), by_token.T @ x.flatten(0, -2), of_bias


def _by_rows(weight: Tensor) -> Tensor:
    """`weight.contiguous()`. torch transposes on one thread and against the cache, unless it is given strips."""
    if weight.is_contiguous() or len(weight) % _STRIP:
        return weight.contiguous()
    return weight.unflatten(0, (-1, _STRIP)).mT.contiguous().mT.contiguous().flatten(0, 1)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _onednn()[1](x.contiguous(), weight, bias, "none", [], "")


def _suits_onednn(weight: Tensor) -> bool:
    return weight.device.type == "cpu" and weight.dtype == torch.float32 and bool(_onednn())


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
    """MKL, the default on x86, uses AVX-512 on Intel's processors alone."""
    found: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # older releases of torch lack it
    return bool(found.get("avx512_f")) and "AMD" in found.get("cpu_name", "")
