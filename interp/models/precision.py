"""Weights that are stored in half precision, with arithmetic in float32.

Tensor cores take a weight as it is. Elsewhere, one strip of it is widened at a time.
"""

from collections.abc import Callable, Iterator
from functools import partial, update_wrapper
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from interp.models.tensor_cores import in_two_terms, uses_two_terms

HALF = (torch.bfloat16, torch.float16)
Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]

_STRIP = 3_000_000
"""Numbers of a matrix that are widened at a time: enough to fill the kernel, and few enough to stay in the heap."""
_MARK = "headwise_computes_in_float32"
_READ_NO_VALUES = frozenset(
    ("__get__", "__getitem__", "__hash__", "__len__", "data_ptr", "detach", "dim", "numel", "size", "t", "transpose")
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


def contracted(equation: str, x: Tensor, weight: Tensor) -> Tensor:
    """`torch.einsum` over one axis, for each head, with a weight in any precision, which needs no gradient."""
    return _Contraction.apply(equation, x, weight) if weight.dtype in HALF else torch.einsum(equation, x, weight)


class _Linear(torch.autograd.Function):
    """Left to itself, autograd would keep every widened weight for the backward pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, product: Product) -> Tensor:
        context.save_for_backward(x if context.needs_input_grad[1] else None, weight)
        context.two_terms = uses_two_terms(x, weight)
        if context.two_terms:
            return _in_two_terms(x, weight.T)
        result = x.new_empty(*x.shape[:-1], len(weight))
        for place, strip in strips(weight):
            result[..., place] = product(x, strip, None)
        return result

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        x, weight = context.saved_tensors
        of_weight = None if x is None else torch.einsum("...o,...i->oi", gradient, x).to(weight.dtype)
        if context.two_terms:
            return _in_two_terms(gradient, weight), of_weight, None
        return sum(gradient[..., place] @ strip for place, strip in strips(weight)), of_weight, None


def _in_two_terms(x: Float[Tensor, "*token in"], weight: Float[Tensor, "in out"]) -> Tensor:
    result = in_two_terms(x.reshape(-1, x.shape[-1]), weight)
    return result.view(*x.shape[:-1], weight.shape[1]).detach()  # autograd lets no one edit a function's view in place


class _Contraction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, equation: str, x: Tensor, weight: Tensor) -> Tensor:
        context.equation = equation
        context.save_for_backward(weight)
        context.two_terms = uses_two_terms(x, weight)
        return _contract(equation, x, weight, context.two_terms)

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
    return torch.einsum(f"{head}{row}{column}->{of_result}", in_two_terms(x, weight)).detach()


def compute_in_float32(module: torch.nn.Module) -> None:
    """From now on, the module's own forward pass widens each weight as it meets it."""
    forward = update_wrapper(partial(_forward, module), module.forward)  # generation reads its signature
    vars(module).update({"forward": forward, _MARK: True})


def computes_in_float32(module: torch.nn.Module) -> bool:
    return _MARK in vars(module)


def _forward(module: Any, *arguments: Any, **keywords: Any) -> Any:
    with _Widening():
        return type(module).forward(module, *arguments, **keywords)


class _Widening(TorchFunctionMode):
    """A weight also passes for float32, since model code casts activations to the dtype of a weight."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if func is functional.linear and len(args) > 1 and args[1].dtype in HALF and args[1].ndim == 2:
            return widened_linear(args[0], args[1], (*args, kwargs.get("bias"))[2])
        if func is torch.addmm and len(args) == 3 and args[2].dtype in HALF and not kwargs:
            return widened_linear(args[1], args[2].T, args[0])
        if func is functional.embedding:
            return widened(func(*args, **kwargs))
        if name in _READ_NO_VALUES:
            return torch.float32 if (result := func(*args, **kwargs)) is HALF[0] or result is HALF[1] else result
        return func(*map(_wide, args), **{key: _wide(value) for key, value in kwargs.items()})


def _wide(value: Any) -> Any:
    if isinstance(value, Tensor):
        return widened(value)
    return torch.float32 if value is HALF[0] or value is HALF[1] else value
