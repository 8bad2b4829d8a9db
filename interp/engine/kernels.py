"""The fastest exact matrix products that this machine has, and a rough one for screening.

oneDNN outruns torch's default on AMD processors. Its entry points in torch are private, so `_onednn` is the only
place that knows them, and any failure of theirs falls back on the public kernel.
"""

from collections.abc import Callable
from functools import cache, partial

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
        multiply(ones, pack(ones, 512), ones[0], "none", [], "")
    except (AttributeError, RuntimeError, TypeError):
        return ()
    return pack, multiply
