"""Quantized models. Those that Transformers can unpack to plain weights are loaded so, and the rest are refused."""

from typing import Any

from torch import Tensor

from interp.errors import InputError

_UNPACKED = ("fp8", "mxfp4")


def unpack_on_loading(name: str, settings: Any) -> None:
    """Changes a checkpoint's config, before any weight is downloaded."""
    quantization = getattr(settings, "quantization_config", None)
    if not quantization:
        return
    method = quantization.get("quant_method") or "see its quantization_config"
    if method not in _UNPACKED:
        raise InputError(f"{name!r} is quantized ({method}), so use the model that it was made from")
    quantization["dequantize"] = True


def require_unquantized(model: Any) -> None:
    """torch's own tools leave no sign in the config."""
    has_packed_layers = any(".quantized." in type(module).__module__ for module in model.modules())
    is_packed = has_packed_layers or any(_is_packed(weight) for weight in model.parameters())
    if is_packed or getattr(model.config, "quantization_config", None):
        raise InputError(
            "this model is quantized; use the model that it was made from. load_pretrained unpacks a checkpoint in "
            "FP8 or MXFP4, and merges a saved LoRA into a base model that is not quantized"
        )


def _is_packed(weight: Tensor) -> bool:
    return weight.itemsize < 2 or type(weight).__module__.startswith("torchao")
