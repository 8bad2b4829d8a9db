"""Reading a Hugging Face language model from the hub or a folder, and saying what is wrong when it is none."""

from pathlib import Path
from typing import Any

import torch

from interp.errors import InputError
from interp.models.describe import require_language_model

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_TASK_HEADS = ("score", "classifier", "pre_classifier", "classification_head", "qa_outputs")


def read_checkpoint(name: str) -> tuple[Any, Any]:
    """The model, in float32, and its tokenizer or None."""
    import transformers
    from safetensors import SafetensorError

    folder, settings = Path(name), None
    try:
        _require_model(name)
        settings = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        for kind in settings.architectures or ():
            require_language_model(kind)
        _require_safetensors(name, settings)
        original, loading = getattr(transformers, f"AutoModelFor{_head(settings)}").from_pretrained(
            name,
            dtype=torch.float32,
            attn_implementation="eager",
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        tokenizer = None
        if not folder.is_dir() or any(folder.glob("tokenizer*")) or any(folder.glob("vocab*")):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        raise InputError(f"cannot load the model {name!r}: {_cause(name, settings, error)}") from error
    if missing := sorted(loading["missing_keys"]):  # Transformers would fill them with random numbers
        raise InputError(f"{name!r} is not a whole language model: it has no weights for {', '.join(missing[:3])}")
    if dropped := sorted(key for key in loading["unexpected_keys"] if key.partition(".")[0] in _TASK_HEADS):
        raise InputError(
            f"{name!r} has a task's head ({dropped[0]}), which would be dropped; use the language model that it "
            "was trained from"
        )
    return original.eval(), tokenizer


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _require_model(name: str) -> None:
    from transformers.utils import find_adapter_config_file

    path = Path(name)
    if path.is_file():
        raise InputError(f"{name} is a file; give the folder that holds a model's config.json, or its name")
    if path.is_absolute() and not path.exists():
        raise InputError(f"there is no folder {name}")
    if find_adapter_config_file(name):  # beside a whole model, Transformers may leave it out without a word
        raise InputError(
            f"{name!r} holds an adapter, such as a LoRA; merge it into its base model with peft's "
            "merge_and_unload(), save that with save_pretrained() to a new folder, and load the folder"
        )
    if path.is_dir() and not (path / "config.json").is_file():
        if (path / "run.json").is_file():
            raise InputError(f"{name} is a run folder; use tasks.load({name!r}).model")
        raise InputError(f"the folder {name} holds no model: it has neither run.json nor config.json")


def _require_safetensors(name: str, settings: Any) -> None:
    """Left to find none on the hub, Transformers asks an outside service to convert the model."""
    from transformers.utils import cached_file

    files = [settings.transformers_weights] if getattr(settings, "transformers_weights", None) else _WEIGHTS
    safe = [file for file in files if ".safetensors" in file]
    if not any(cached_file(name, file, _raise_exceptions_for_missing_entries=False) for file in safe):
        raise InputError(
            f"{name!r} has no weights in safetensors, the only format that is read, since a .bin file can run code. "
            "If you trust it, load it with Transformers, save it and its tokenizer with save_pretrained() to a new "
            "folder, and load the folder"
        )


def _head(settings: Any) -> str:
    """BERT has a causal class too, which still sees later tokens unless the config says `is_decoder`."""
    import transformers

    if settings.is_encoder_decoder:
        return "Seq2SeqLM"
    named = any(kind.endswith("ForMaskedLM") for kind in settings.architectures or ())
    encoder = type(settings) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(settings, "is_decoder", False)
    return "MaskedLM" if named or encoder else "CausalLM"


def _cause(name: str, settings: Any, error: Exception) -> str:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    login = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error.__cause__, GatedRepoError):
        return f"it is gated. Ask for access at https://huggingface.co/{name}, then {login}"
    if isinstance(error.__cause__, RepositoryNotFoundError):
        return f"there is no such folder, and no public model of that name; for a private one, {login}"
    if quantization := getattr(settings, "quantization_config", None):
        method = quantization.get("quant_method", "") if isinstance(quantization, dict) else ""
        return f"it is quantized ({method or 'see its quantization_config'}), so use the model that it was made from"
    return first_line(error)
