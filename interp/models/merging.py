"""Adapters from peft, such as a LoRA, merged into the weights that they adapt."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from interp.errors import InputError
from interp.models.downloads import first_line
from interp.models.precision import widened


def is_pefts(module: object) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def adapted_model(wrapper: Any) -> Any:
    """The Hugging Face model inside a `PeftModel`. The adapters' layers stand among its own."""
    for settings in wrapper.peft_config.values():
        require_mergeable(settings)
    kind = sys.modules["transformers"].PreTrainedModel
    return next((module for module in wrapper.modules() if isinstance(module, kind)), wrapper)


def require_mergeable(settings: Any) -> None:
    """Some methods add tokens, or choose among adapters as the model runs. No weights could stand for those."""
    if settings.is_prompt_learning or settings.is_adaption_prompt or settings.peft_type == "XLORA":
        raise InputError(
            f"this adapter ({type(settings).__name__}) cannot be merged into the model's weights, as a LoRA can, so "
            "only its base model can be analysed"
        )


def adapter_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each that lies in no other, with its path."""
    for name, child in module.named_children():
        if is_pefts(child):
            yield prefix + name, child
        else:
            yield from adapter_layers(child, f"{prefix}{name}.")


def merge_adapters(model: Any, storage: torch.dtype | None = None) -> None:
    """Put a plain layer in the place of each adapter's. No tensor that the model had is written to.

    A merged weight is in at least float32 unless `storage` is given, since half precision would round off much of a
    small update.
    """
    for path in [path for path, _ in adapter_layers(model)]:
        layer = model.get_submodule(path)
        for part in layer.modules():
            for name, weight in list(part.named_parameters(recurse=False)):
                setattr(part, name, nn.Parameter(widened(weight.detach()).clone(), weight.requires_grad))
        try:
            plain = _merged(layer)
        except (NotImplementedError, AttributeError, ValueError, RuntimeError) as error:
            raise InputError(f"peft cannot merge the adapter at {path}: {first_line(error)}") from error
        _pass_hooks_on(layer, plain)
        model.set_submodule(path, plain if storage is None else plain.to(storage))


def _merged(layer: Any) -> nn.Module:
    """As the layer would run: inside `disable_adapter()`, that is without its adapters."""
    is_on = not layer.disable_adapters
    is_merged = getattr(layer, "merged", False)
    if is_merged and not is_on:
        layer.unmerge()
    must_merge = is_on and not is_merged
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=must_merge, safe_merge=False, adapter_names=None)
    if must_merge:
        layer.merge()
    return layer.get_base_layer()


def _pass_hooks_on(layer: nn.Module, plain: nn.Module) -> None:
    for table in (
        "_forward_pre_hooks",
        "_forward_hooks",
        "_forward_pre_hooks_with_kwargs",
        "_forward_hooks_with_kwargs",
    ):
        getattr(plain, table).update(getattr(layer, table))
