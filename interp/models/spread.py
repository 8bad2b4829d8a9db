"""A model whose layers are on several devices.

Activations stay on its first device. Only a product with a weight matrix is done where that matrix is, so caches, edits
and metrics need know of one device alone.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from interp.devices import checked_device
from interp.errors import InputError, option, require_choice

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]

STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
"""The names of Transformers's ways of dividing layers between GPUs."""


@dataclass(frozen=True)
class Placement:
    """Where a model is to be loaded."""

    devices: list[torch.device]
    device_map: Any
    """As Transformers takes it."""

    @classmethod
    def of(cls, device: str, device_map: object) -> "Placement":
        if device_map is None:
            target = checked_device(device)
            return cls([target], None if target.type == "cpu" else {"": target})
        if str(device) not in ("cpu", "cuda"):
            raise InputError(f"give {option('device', device)} or {option('device_map', 'MAP')}, not both")
        if isinstance(device_map, Mapping) and device_map:
            names = (f"cuda:{place}" if isinstance(place, int) else place for place in device_map.values())
            return cls(list(dict.fromkeys(map(checked_device, names))), dict(device_map))
        require_choice("device_map", device_map, STRATEGIES)
        checked_device("cuda")
        return cls([torch.device("cuda", number) for number in range(torch.cuda.device_count())], device_map)


def is_spread(module: nn.Module) -> bool:
    return len({weight.device for weight in module.parameters()}) > 1


def require_resident(module: nn.Module) -> None:
    """accelerate leaves a weight that it has offloaded on the meta device."""
    places = {weight.device for weight in module.parameters()}
    kinds = {place.type for place in places}
    if "meta" in kinds or len(kinds) > 1:
        raise InputError(
            f"this model's weights are on {' and '.join(sorted(map(str, places)))}; load it on one real device, or "
            "on several GPUs with none of it offloaded to the CPU or the disk"
        )


def where_the_weight_is(product: Product, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The result is on the device of `x`."""
    if weight.device == x.device:
        return product(x, weight, bias if bias is None else bias.to(x.device))
    result = product(x.to(weight.device), weight, None).to(x.device)
    return result if bias is None else result + bias.to(x.device)


def stop_moving_activations(original: Any) -> None:
    """Takes off the hooks by which accelerate makes activations follow the layers."""
    from accelerate.hooks import remove_hook_from_module

    remove_hook_from_module(original, recurse=True)
