"""The fastest exact matrix product that this machine has, and a rough one for screening."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional


def prepared_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """`x @ weight.T + bias` for a weight that will be used many times, without gradients.

    oneDNN with a prepacked weight outruns torch's default on AMD processors. Its entry points are private, so
    this is the only place that knows them, and any failure of theirs falls back on the public kernel.
    """
    if weight.device.type == "cpu" and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        try:
            packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 512)
            offset = None if bias is None else bias.contiguous()

            def onednn(x: Tensor) -> Tensor:
                if not x.numel():
                    return functional.linear(x, weight, bias)
                return torch.ops.mkldnn._linear_pointwise(x.contiguous(), packed, offset, "none", [], "")

            onednn(weight.new_zeros(1, weight.shape[1]))
        except (AttributeError, RuntimeError, TypeError):
            pass
        else:
            return onednn
    return lambda x: functional.linear(x, weight, bias)


def rough_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """The same in bfloat16. Only the product is rounded: what goes in and comes out keeps its type."""
    low = weight.to(torch.bfloat16, memory_format=torch.contiguous_format)
    return lambda x: functional.linear(x.bfloat16(), low).to(x.dtype).add_(0 if bias is None else bias)
