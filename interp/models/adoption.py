"""A Hugging Face model that the user has loaded, as a TransformerLens one.

TransformerLens rewires the model that it wraps. So it is given a twin, with modules of its own and the same tensors,
and the user's model is left as it was.
"""

import copy
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from interp.errors import InputError
from interp.models.calls import replaced
from interp.models.checkpoints import has_tokenizer
from interp.models.describe import require_language_model
from interp.models.fingerprint import fingerprint
from interp.models.lens import Model, inner, is_bridge
from interp.models.pretrained import wrapped


@dataclass(frozen=True, eq=False)
class _Twin:
    model: Model
    made_from: object


_TWINS: WeakKeyDictionary[Any, _Twin] = WeakKeyDictionary()
_TOKENIZERS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def as_model(given: Any) -> Model:
    """Every public function passes its model through here first. All but a Hugging Face model come back as they are."""
    if type(given).__module__.startswith("peft."):
        raise InputError("this model has an adapter, such as a LoRA; pass model.merge_and_unload(), which merges it")
    if "transformers" not in sys.modules or not isinstance(given, sys.modules["transformers"].PreTrainedModel):
        return given
    tokenizer, modules = _tokenizer(given), fingerprint(given)
    now = modules, given.config.to_json_string(), id(tokenizer), len(tokenizer or ())
    if modules and given in _TWINS and _TWINS[given].made_from == now:
        return _TWINS[given].model
    _TWINS.pop(given, None)
    model = wrapped(given.name_or_path or type(given).__name__, _twin(given), tokenizer)
    if modules and not _holds_copies(model, given):
        _TWINS[given] = _Twin(model, now)
    return model


@contextmanager
def redirected(given: Any, model: Model) -> Iterator[None]:
    """While it lasts, a call of the user's own model runs its twin, where the hooks are."""
    if given is model:
        yield
        return
    if not is_bridge(model):
        raise InputError("under TransformerLens 3, edit the T5 that load_pretrained gives, not Hugging Face's own")

    def refuse(*_: Any, **__: Any) -> None:
        raise InputError("inside edited(), call the whole model; its parts by themselves would run unedited")

    with ExitStack() as stack:
        for name in ("forward", "generate"):
            if hasattr(given, name):
                method = getattr(model.original_model, name)
                stack.enter_context(replaced(given, name, lambda _, *args, method=method, **kw: method(*args, **kw)))
        for part in {given.base_model, getattr(given, "encoder", given)} - {given}:
            stack.enter_context(replaced(part, "forward", refuse))
        yield


def _twin(given: Any) -> Any:
    kind = type(given).__name__
    require_language_model(kind)
    if any(type(module).__module__.startswith("transformer_lens") for module in given.modules()):
        raise InputError("TransformerLens has wrapped this model already; pass the TransformerLens model")
    if given.get_output_embeddings() is None:
        raise InputError(f"a {kind} has no unembedding; load it with AutoModelForCausalLM, or the like")
    if getattr(given.config, "quantization_config", None):
        raise InputError("this model is quantized; use the model that it was made from")
    if len(devices := {str(weight.device) for weight in given.parameters()}) > 1 or devices == {"meta"}:
        raise InputError(f"this model's weights are on {' and '.join(sorted(devices))}; load it on one real device")
    shared = chain(given.parameters(), given.buffers(), [getattr(given, "tokenizer", None)])
    twin = copy.deepcopy(given, {id(each): each for each in shared})
    twin.set_attn_implementation("eager")
    return twin.eval()


def _holds_copies(model: Model, given: Any) -> bool:
    """TransformerLens splits some fused weights into copies, which would not follow the user's changes."""
    theirs = {weight.untyped_storage().data_ptr() for weight in given.parameters()}
    own = [weight for weight in inner(model).parameters() if weight.untyped_storage().data_ptr() not in theirs]
    return any(weight.ndim > 1 or weight.any() for weight in own)  # it adds a zero bias to the unembedding


def _tokenizer(given: Any) -> Any:
    """The one that the user attached, or else the one beside the model's files, if those are on this machine."""
    if (attached := getattr(given, "tokenizer", None)) is not None:
        return attached
    if given not in _TOKENIZERS:
        _TOKENIZERS[given] = _saved_tokenizer(given.name_or_path)
    tokenizer, size = _TOKENIZERS[given]
    return tokenizer if size == given.config.get_text_config().vocab_size else None  # or tokens have been added


def _saved_tokenizer(name: str) -> tuple[Any, int | None]:
    """With the size of the vocabulary that it was saved for."""
    from transformers import AutoConfig, AutoTokenizer
    from transformers.utils import cached_file

    local: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
    try:
        if not name or not has_tokenizer(Path(str(cached_file(name, "config.json", local_files_only=True))).parent):
            return None, None
        size = AutoConfig.from_pretrained(name, **local).get_text_config().vocab_size
        return AutoTokenizer.from_pretrained(name, **local), size
    except (OSError, ValueError):
        return None, None
