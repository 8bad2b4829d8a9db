"""A folder or hub repository that holds an adapter, such as a LoRA, read as its merged model."""

from pathlib import Path
from typing import Any

import torch

from interp.errors import InputError, option
from interp.models.checkpoints import check_name, first_file, has_tokenizer, read_checkpoint, reading
from interp.models.merging import merge_adapters, require_mergeable
from interp.models.precision import HALF
from interp.models.spread import Placement

_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"


def holds_adapter(name: str, revision: str | None) -> bool:
    from transformers.utils import find_adapter_config_file

    check_name(name, revision)
    with reading(name, revision):
        return find_adapter_config_file(name, revision=revision) is not None


def read_adapted(
    name: str, asked: torch.dtype | None, revision: str | None, placement: Placement
) -> tuple[Any, Any, list[str]]:
    """As `read_checkpoint`."""
    with reading(name, revision):
        weights = _adapter_weights(name, revision)
        settings = _adapter_config(name, weights.parent)
        own_tokenizer = _own_tokenizer(name, revision)
    base = settings.base_model_name_or_path
    try:
        if holds_adapter(base, settings.revision):
            raise InputError(f"{base!r} holds an adapter too")
        original, tokenizer, warnings = read_checkpoint(base, asked or torch.float32, settings.revision, placement)
    except InputError as error:
        raise InputError(
            f"{name!r} is an adapter for {base!r}, as base_model_name_or_path says in its {_CONFIG}, but {error}"
        ) from error
    with reading(name, revision):
        _attach(name, original, settings, weights)
    merge_adapters(original, asked)
    if asked in HALF:
        warnings.append(
            f"The adapter's update was rounded to {str(asked).removeprefix('torch.')}, so these results are of a "
            f"slightly different model. For the model itself, use {option('dtype', 'float32')}."
        )
    return original.eval(), own_tokenizer or tokenizer, warnings


def _adapter_weights(name: str, revision: str | None) -> Path:
    if Path(name).is_dir() and any(Path(name).glob("model*.safetensors")):
        raise InputError(
            f"{name} holds both an adapter and a whole model, which may or may not be the result of "
            "merge_and_unload(); move one of them to a folder of its own"
        )
    if not (weights := first_file(name, [_WEIGHTS], revision)):
        raise InputError(
            f"the adapter {name!r} has no {_WEIGHTS}, and a .bin file can run code. If you trust it, load it with "
            "peft, and pass that model or its merge_and_unload()"
        )
    return weights


def _adapter_config(name: str, folder: Path) -> Any:
    try:
        from peft import PeftConfig
    except ImportError as error:
        raise InputError(f"{name!r} holds an adapter, which needs peft: pip install 'headwise[peft]'") from error
    try:
        settings = PeftConfig.from_pretrained(str(folder))
    except (TypeError, KeyError) as error:
        raise InputError(f"peft does not know the {_CONFIG} of {name!r}: {error}") from error
    require_mergeable(settings)
    if not settings.base_model_name_or_path:
        raise InputError(f"the {_CONFIG} of {name!r} names no model; set its base_model_name_or_path")
    if settings.task_type not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
        raise InputError(f"{name!r} is an adapter for the task {settings.task_type}, and not for predicting tokens")
    return settings


def _own_tokenizer(name: str, revision: str | None) -> Any:
    """Fine-tuning often adds tokens or a chat template."""
    from transformers import AutoTokenizer

    is_saved = (
        has_tokenizer(Path(name)) if Path(name).is_dir() else first_file(name, ["tokenizer_config.json"], revision)
    )
    return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False) if is_saved else None


def _attach(name: str, original: Any, settings: Any, weights: Path) -> None:
    """peft itself only warns of weights that fit no layer."""
    from peft import PeftModel

    with torch.random.fork_rng():  # new layers are filled at random first
        _fit_vocabulary(original, weights)
        loading = PeftModel(original, settings).load_adapter(str(weights.parent), "default", torch_device="cpu")
    if unmatched := [*loading.unexpected_keys, *loading.missing_keys]:
        raise InputError(
            f"the adapter {name!r} does not fit {settings.base_model_name_or_path!r}: only one of them has "
            f"{unmatched[0]}. Load it with peft as it was trained, and pass that model"
        )


def _fit_vocabulary(original: Any, weights: Path) -> None:
    """An adapter that was trained with added tokens holds the whole embedding."""
    from safetensors import safe_open

    embedding = original.get_input_embeddings()
    path = next(path for path, module in original.named_modules() if module is embedding)
    with safe_open(weights, "pt") as file:
        for key in list(file.keys()):
            if key.endswith((f"{path}.weight", f"{path}.base_layer.weight")):
                original.resize_token_embeddings(file.get_slice(key).get_shape()[0], mean_resizing=False)
