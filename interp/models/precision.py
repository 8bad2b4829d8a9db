"""Weights that are stored in half precision, with arithmetic in float32.

Tensor cores take a weight as it is. Elsewhere, one strip of it is widened at a time.
"""

import math
from collections.abc import Iterator
from functools import partial, update_wrapper
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from interp.models.spread import Product, is_spread, where_the_weight_is
from interp.models.tensor_cores import in_two_terms, uses_two_terms

HALF = (torch.bfloat16, torch.float16)

_STRIP = 3_000_000
"""Numbers of a matrix that are widened at a time: enough to fill the kernel, and few enough to stay in the heap."""
_MARK = "headwise_computes_in_float32"
_READ_NO_VALUES = frozenset(
    ("__get__", "__hash__", "__len__", "data_ptr", "detach", "dim", "numel", "size", "t", "transpose")
)


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF else tensor


def strips(weight: Float[Tensor, "out in"]) -> Iterator[tuple[slice, Tensor]]:
    """Some rows at a time, widened, each with its place."""
    rows = max(1, _STRIP // weight.shape[1])
    return ((slice(at, at + rows), widened(weight[at : at + rows])) for at in range(0, len(weight), rows))


def widened_linear(x: Tensor, weight: Tensor, bias: Tensor | None, product: Product = functional.linear) -> Tensor:
    """`functional.linear` for a weight in half precision."""
    result = _Linear.apply(widened(x), weight, product)
    return result if bias is None else result + bias


def stored_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`functional.linear` for a weight in any precision, on any device."""
    return where_the_weight_is(widened_linear if weight.dtype in HALF else functional.linear, x, weight, bias)


def contracted(equation: str, x: Tensor, weight: Tensor) -> Tensor:
    """`torch.einsum` over one axis, for each head, with a weight in any precision, which needs no gradient."""
    contract = _Contraction.apply if weight.dtype in HALF else torch.einsum
    return contract(equation, x.to(weight.device), weight).to(x.device)


class _Linear(torch.autograd.Function):
    """Left to itself, autograd would keep every widened weight for the backward pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, product: Product) -> Tensor:
        context.save_for_backward(x if context.needs_input_grad[1] else None, weight)
        context.two_terms = uses_two_terms(x, weight)
        if context.two_terms:
            return _in_two_terms(x, weight.T).detach()  # autograd lets no one edit a function's view in place
        result = x.new_empty(*x.shape[:-1], len(weight))
        for place, strip in strips(weight):
            result[..., place] = product(x, strip, None)
        return result

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        x, weight = context.saved_tensors
        of_weight = None if x is None else torch.einsum("...o,...i->oi", gradient, x).to(weight.dtype)
        if context.two_terms:
            return _Gradient.apply(gradient, weight), of_weight, None
        return sum(gradient[..., place] @ strip for place, strip in strips(weight)), of_weight, None


class _Gradient(torch.autograd.Function):
    """Under `vmap`, many gradients share one product. torch would loop over them, having no rule for `out_dtype`."""

    @staticmethod
    def forward(gradient: Tensor, weight: Tensor) -> Tensor:
        return _in_two_terms(gradient, weight)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        """It is never differentiated."""

    @staticmethod
    def vmap(_: Any, axes: Any, *operands: Tensor) -> tuple[Tensor, int]:
        gradient, weight = operands
        return _in_two_terms(gradient.movedim(axes[0], 0), weight), 0


def _in_two_terms(x: Float[Tensor, "*token in"], weight: Float[Tensor, "in out"]) -> Tensor:
    result = in_two_terms(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), weight)
    return result.view(*x.shape[:-1], weight.shape[1])


class _Contraction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, equation: str, x: Tensor, weight: Tensor) -> Tensor:
        context.equation = equation
        context.save_for_backward(weight)
        context.two_terms = uses_two_terms(x, weight)
        return _contract(equation, x, weight, context.two_terms).detach()

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        of_x, of_weight, of_result = context.equation.replace("->", ",").split(",")
        (weight,) = context.saved_tensors
        return None, _contract(f"{of_result},{of_weight}->{of_x}", gradient, weight, context.two_terms), None


def _contract(equation: str, x: Tensor, weight: Tensor, two_terms: bool) -> Tensor:
    if not two_terms:
        return torch.einsum(equation, x, weight.float())
    of_x, of_weight, of_result = equation.replace("->", ",").split(",")
    (row,) = set(of_x) - set(of_weight)
    (summed,) = set(of_x) - set(of_result)
    (column,) = set(of_weight) - set(of_x)
    head = of_x.replace(row, "").replace(summed, "")
    x = torch.einsum(f"{of_x}->{head}{row}{summed}", x)
    weight = torch.einsum(f"{of_weight}->{head}{summed}{column}", weight)
    return torch.einsum(f"{head}{row}{column}->{of_result}", in_two_terms(x, weight))


def compute_in_float32(module: torch.nn.Module) -> None:
    """From now on, the module's own forward pass widens each weight as it meets it, and keeps to its first device."""
    forward = partial(_forward, module, is_spread(module))
    vars(module).update({"forward": update_wrapper(forward, module.forward), _MARK: True})  # generation reads it


def computes_in_float32(module: torch.nn.Module) -> bool:
    return _MARK in vars(module)


def _forward(module: Any, spread: bool, *arguments: Any, **keywords: Any) -> Any:
    with _Widening(next(module.parameters()).device if spread else None):
        return type(module).forward(module, *arguments, **keywords)


class _Widening(TorchFunctionMode):
    """A weight also passes for float32, and for being at `home`, since model code casts and moves activations to it."""

    def __init__(self, home: torch.device | None) -> None:
        super().__init__()
        self._home = home

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if func is functional.linear and len(args) > 1 and self._is_stored(args[1]):
            return stored_linear(args[0], args[1], (*args, kwargs.get("bias"))[2])
        if func is torch.addmm and len(args) == 3 and self._is_stored(args[2]) and not kwargs:
            return stored_linear(args[1], args[2].T, args[0])
        if func is functional.embedding:
            return self._usable(func(self._beside(args[0], args[1]), *args[1:], **kwargs))
        if name == "__getitem__":
            return func(args[0], self._beside(args[1], args[0]))
        if name in _READ_NO_VALUES:
            result = func(*args, **kwargs)
            return result if isinstance(result, Tensor) else self._usable(result)
        return func(*map(self._usable, args), **{key: self._usable(value) for key, value in kwargs.items()})

    def _is_stored(self, weight: Tensor) -> bool:
        return weight.ndim == 2 and (weight.dtype in HALF or self._is_away(weight.device))

    def _is_away(self, device: torch.device) -> bool:
        return self._home is not None and device != self._home and device.type != "cpu"

    def _beside(self, index: Any, table: Tensor) -> Any:
        if isinstance(index, tuple):
            return tuple(self._beside(part, table) for part in index)
        return index.to(table.device) if isinstance(index, Tensor) and self._is_away(table.device) else index

    def _usable(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return widened(value.to(self._home) if self._is_away(value.device) else value)
        if isinstance(value, torch.device) and self._is_away(value):
            return self._home
        if self._home is not None and type(value) in (list, tuple):
            return type(value)(map(self._usable, value))
        return torch.float32 if value is HALF[0] or value is HALF[1] else value
