"""An MLP's activation functions, each of which may overwrite its input; and the soft cap."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

_SLOPE = 2 * math.sqrt(2 / math.pi)


def _relu(x: Tensor) -> Tensor:
    """With more than two axes, a linear layer's output is a view, which autograd copies if it is changed in place."""
    return functional.relu(x, inplace=x.ndim == 2 or not x.requires_grad)


def _silu(x: Tensor) -> Tensor:
    return functional.silu(x, inplace=not x.requires_grad)


def _gelu_tanh(x: Tensor) -> Tensor:
    """Uses (1 + tanh u) / 2 = sigmoid(2u). On a CPU, four passes with a sigmoid are faster than torch's fused GELU."""
    if x.requires_grad or x.device.type != "cpu":
        return functional.gelu(x, approximate="tanh")
    return torch.addcmul(x.new_tensor(_SLOPE), x, x, value=_SLOPE * 0.044715).mul_(x).sigmoid_().mul_(x)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": _relu,
    "gelu": functional.gelu,
    "gelu_new": _gelu_tanh,
    "gelu_fast": _gelu_tanh,
    "gelu_pytorch_tanh": _gelu_tanh,
    "silu": _silu,
}


def soft_capped(x: Tensor, cap: float | None) -> Tensor:
    return cap * (x / cap).tanh() if cap else x
