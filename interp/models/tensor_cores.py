"""Products of float32 activations with half-precision weights, at the speed of a GPU's tensor cores.

Tensor cores multiply half-precision numbers exactly and add the products in float32. So an activation is written as two
half-precision terms, its rounded value and what the rounding lost, and both are multiplied by the weight as it is
stored. That keeps 16 bits of an activation in bfloat16 and 22 in float16, of float32's 24.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from jaxtyping import Float
from torch import Tensor

_FIRST_GENERATION = {torch.float16: 7, torch.bfloat16: 8}
"""The compute capability from which CUDA's tensor cores take each precision: Volta's and Ampere's."""
_FLOAT16_TOP = 2.0**14
"""A row's largest number is scaled to this, since float16 overflows at 65,504 and loses small gradients."""
_CHOSEN: ContextVar[bool | None] = ContextVar("two_terms", default=None)


@contextmanager
def two_terms(used: bool) -> Iterator[None]:
    """Whether products use two terms, whatever the device. A CPU then emulates the tensor cores."""
    token = _CHOSEN.set(used)
    try:
        yield
    finally:
        _CHOSEN.reset(token)


def uses_two_terms(x: Tensor, weight: Tensor) -> bool:
    if x.dtype != torch.float32:
        return False
    if (chosen := _CHOSEN.get()) is not None:
        return chosen
    return weight.is_cuda and _has_tensor_cores(weight.device, weight.dtype)


def in_two_terms(x: Float[Tensor, "*head row in"], weight: Float[Tensor, "*head in out"]) -> Tensor:
    """`x @ weight` in float32, outside autograd. Both terms go through one product, so the weight is read once."""
    scale = None
    if weight.dtype == torch.float16:
        scale = (x.abs().amax(-1, keepdim=True) / _FLOAT16_TOP).clamp(min=torch.finfo(x.dtype).tiny)
        x = x / scale
    rows = x.shape[-2]
    terms = weight.new_empty(*x.shape[:-2], 2 * rows, x.shape[-1])
    rounded = terms.narrow(-2, 0, rows).copy_(x)
    torch.sub(x, rounded, out=terms.narrow(-2, rows, rows))  # in float32, and rounded as it is written
    products = _summed_in_float32(terms, weight)
    result = products.narrow(-2, 0, rows) + products.narrow(-2, rows, rows)
    return result if scale is None else result * scale


def _summed_in_float32(a: Tensor, b: Tensor) -> Tensor:
    """torch has `out_dtype` on CUDA alone. Widening both sides gives the same exact products."""
    if not a.is_cuda:
        return a.float() @ b.float()
    multiply = torch.mm if a.ndim == 2 else torch.bmm
    return multiply(a, b, out_dtype=torch.float32)


@cache
def _has_tensor_cores(device: torch.device, dtype: torch.dtype) -> bool:
    """`out_dtype` came with torch 2.8."""
    has_call = "dtype" in torch.ops.aten.mm.overloads()
    return has_call and torch.cuda.get_device_capability(device)[0] >= _FIRST_GENERATION[dtype]
