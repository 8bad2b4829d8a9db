"""Pretrained models by Hugging Face name or folder."""

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal, get_args

import torch

from interp.arithmetic import exact
from interp.devices import Device
from interp.errors import InputError, require_choice, shown
from interp.flags import Flag
from interp.models.adapter_folders import holds_adapter, read_adapted
from interp.models.adapters.hooked_module import WARNINGS
from interp.models.adapters.to_tokens import tokenise_as_analyses_do
from interp.models.adapters.wrapping import wrapped
from interp.models.checkpoints import read_checkpoint
from interp.models.lens import LensModule
from interp.models.spread import STRATEGIES, Placement

Storage = Literal["auto", "float32", "bfloat16", "float16"]


@exact
def load_pretrained(
    name: str | os.PathLike[str],
    *,
    device: Device = "cpu",
    dtype: Annotated[Storage | torch.dtype, Flag(choices=get_args(Storage), default="auto")] = "float32",
    device_map: Annotated[str | Mapping[str, Any] | None, Flag(choices=STRATEGIES)] = None,
    revision: str | None = None,
) -> LensModule:
    """Load a Hugging Face model, with its weights as published.

    Nothing is folded or centred, since folding the value bias would change what zero ablation means. Only safetensors
    are read, and no code from the model's repository runs.

    Args:
        name: Its name on the hub, or its folder. An adapter, such as a LoRA, is merged into the model that it names.
        device: `"cpu"` or a CUDA device.
        dtype: How the weights are stored; `"auto"` is the checkpoint's own precision. Arithmetic is always in float32,
            so that can halve the memory and changes no result. On a GPU it also lets the tensor cores work.
        device_map: Spreads the layers over several GPUs, as in Transformers.
        revision: A branch, tag or commit on the hub, such as `"step1000"`.

    Returns:
        A TransformerLens model. One whose output TransformerLens does not reproduce is refused.
    """
    if not isinstance(name, str | os.PathLike) or not str(name).strip():
        is_loaded = isinstance(name, torch.nn.Module)
        ready = "; a model that is loaded already goes straight into any analysis" if is_loaded else ""
        raise InputError(f"expected the Hugging Face name of a model, or its folder, not {shown(name)}{ready}")
    require_choice("dtype", storage := str(dtype).removeprefix("torch."), get_args(Storage))
    if not (revision is None or (isinstance(revision, str) and revision.strip())):
        raise InputError(f'a revision is a name, such as "step1000", not {shown(revision)}')
    name = os.fspath(name)
    placement = Placement.of(device, device_map)
    precision = None if storage == "auto" else getattr(torch, storage)
    with _no_collections(), _no_loading_bar():
        read = read_adapted if holds_adapter(name, revision) else read_checkpoint
        original, tokenizer, warnings = read(name, precision, revision, placement)
        model = wrapped(name, original, tokenizer)
    setattr(model, WARNINGS, warnings)
    tokenise_as_analyses_do(model)
    return model


@contextmanager
def _no_collections() -> Iterator[None]:
    """The first load imports 2,000 modules, whose lasting objects the garbage collector would search many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _no_loading_bar() -> Iterator[None]:
    """In a notebook, the bar of Transformers is a widget, which is saved broken. A download keeps its own bar."""
    from transformers.utils.logging import set_tqdm_hook

    before = set_tqdm_hook(lambda make, given, named: make(*given, **named | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(before)
