"""Reading a Hugging Face language model from the hub or a folder, and saying what is wrong when it is none."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from interp.errors import InputError, option
from interp.models.downloads import download_failure, first_line, refusal
from interp.models.expert_loading import experts_read_in_turn
from interp.models.memory_check import require_memory
from interp.models.precision import HALF
from interp.models.quantized import unpack_on_loading
from interp.models.spread import Placement, require_resident
from interp.models.support import require_language_model

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_PRECISIONS = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_TASK_HEADS = ("score", "classifier", "pre_classifier", "classification_head", "qa_outputs")


def read_checkpoint(
    name: str, asked: torch.dtype | None, revision: str | None, placement: Placement
) -> tuple[Any, Any, list[str]]:
    """The model, its tokenizer or None, and warnings. With no precision asked for, no weight is rounded."""
    import transformers

    folder = Path(name)
    where: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    with reading(name, revision):
        _require_model(name)
        settings = transformers.AutoConfig.from_pretrained(name, **where)
        for kind in settings.architectures or ():
            require_language_model(kind)
        unpack_on_loading(name, settings)
        maker = getattr(transformers, f"AutoModelFor{_head(settings)}")
        dtype = asked or (settings.dtype if settings.dtype in HALF else torch.float32)
        require_memory(name, maker, settings, dtype, placement.devices)
        weights = _require_safetensors(name, revision, settings)
        with experts_read_in_turn(settings):
            original, loading = maker.from_pretrained(
                name,
                config=settings,
                dtype=dtype,
                device_map=placement.device_map,
                attn_implementation="eager",
                use_kernels=False,  # or on a GPU, Transformers fetches compiled code from the hub
                use_safetensors=True,
                output_loading_info=True,
                **where,
            )
        tokenizer = None
        if not folder.is_dir() or has_tokenizer(folder):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **where)
    if missing := sorted(loading["missing_keys"]):  # Transformers would fill them with random numbers
        raise InputError(f"{name!r} is not a whole language model: it has no weights for {', '.join(missing[:3])}")
    if dropped := sorted(key for key in loading["unexpected_keys"] if key.partition(".")[0] in _TASK_HEADS):
        raise InputError(
            f"{name!r} has a task's head ({dropped[0]}), which would be dropped; use the language model that it "
            "was trained from"
        )
    if asked is None and _other_precisions(weights.parent, dtype, matrices_only=False):  # the config did not say
        del original
        return read_checkpoint(name, torch.float32, revision, placement)
    require_resident(original)
    return original.eval(), tokenizer, _rounding(weights.parent, dtype)


@contextmanager
def reading(name: str, revision: str | None) -> Iterator[None]:
    """What the libraries raise of a model's files or their download becomes an `InputError` with the cause."""
    from safetensors import SafetensorError

    try:
        yield
    except InputError:
        raise
    except Exception as error:
        failure = refusal(error, name) or download_failure(error)
        if not failure and not isinstance(error, OSError | ValueError | RuntimeError | ImportError | SafetensorError):
            raise
        at = f" at the revision {revision!r}" if revision else ""
        raise InputError(f"cannot load the model {name!r}{at}: {failure or first_line(error)}") from error


def has_tokenizer(folder: Path) -> bool:
    return any(folder.glob("tokenizer*")) or any(folder.glob("vocab*"))


def _other_precisions(folder: Path, dtype: torch.dtype, *, matrices_only: bool) -> list[str]:
    """Those of the checkpoint's tensors that `dtype` cannot hold."""
    from safetensors import safe_open

    stored = set[str]()
    wanted = str(dtype).removeprefix("torch.")
    for path in folder.glob("model*.safetensors") if dtype != torch.float32 else ():
        with safe_open(path, "pt") as file:
            slices = [file.get_slice(key) for key in list(file.keys())]
            counted = [each for each in slices if len(each.get_shape()) == 2 or not matrices_only]
            stored |= {_PRECISIONS.get(each.get_dtype(), wanted) for each in counted}
    return sorted(stored - {wanted})


def _rounding(folder: Path, dtype: torch.dtype) -> list[str]:
    """A warning if the checkpoint's matrices are in a precision that `dtype` cannot hold."""
    wanted = str(dtype).removeprefix("torch.")
    return [
        f"The checkpoint is in {own}, and its weights were rounded to {wanted}, so these results are of a slightly "
        f"different model. For the model itself, use {option('dtype', own)}."
        for own in _other_precisions(folder, dtype, matrices_only=True)[-1:]
    ]


def check_name(name: str, revision: str | None) -> None:
    path = Path(name)
    if path.is_file():
        raise InputError(f"{name} is a file; give the folder that holds a model's config.json, or its name")
    if path.is_absolute() and not path.exists():
        raise InputError(f"there is no folder {name}")
    if revision and path.is_dir():
        raise InputError(f"{name} is a folder, which has no revisions; they belong to a model on the hub")


def _require_model(name: str) -> None:
    path = Path(name)
    if path.is_dir() and not (path / "config.json").is_file():
        if (path / "run.json").is_file():
            raise InputError(f"{name} is a run folder; use tasks.load({name!r}).model")
        raise InputError(f"the folder {name} holds no model: it has neither run.json nor config.json")


def _require_safetensors(name: str, revision: str | None, settings: Any) -> Path:
    """Left to find none on the hub, Transformers asks an outside service to convert the model."""
    files = [settings.transformers_weights] if getattr(settings, "transformers_weights", None) else _WEIGHTS
    safe = [file for file in files if ".safetensors" in file]
    if not (path := first_file(name, safe, revision)):
        raise InputError(
            f"{name!r} has no weights in safetensors, the only format that is read, since a .bin file can run code. "
            "If you trust it, load it with Transformers, save it and its tokenizer with save_pretrained() to a new "
            "folder, and load the folder"
        )
    return path


def first_file(name: str, files: list[str], revision: str | None) -> Path | None:
    """Of these, the first that the model has. A file that cannot be reached is not taken to be missing."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    if Path(name).is_dir():
        return next((Path(name, file) for file in files if Path(name, file).is_file()), None)
    unreached = None
    for file in files:
        try:
            return Path(hf_hub_download(name, file, revision=revision))
        except LocalEntryNotFoundError as error:
            unreached = error
        except EntryNotFoundError:
            continue
    if unreached:
        raise unreached
    return None


def _head(settings: Any) -> str:
    """BERT has a causal class too, which still sees later tokens unless the config says `is_decoder`."""
    import transformers

    if settings.is_encoder_decoder:
        return "Seq2SeqLM"
    named = any(kind.endswith("ForMaskedLM") for kind in settings.architectures or ())
    encoder = type(settings) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(settings, "is_decoder", False)
    return "MaskedLM" if named or encoder else "CausalLM"
