"""A Hugging Face model that the user has loaded, as a TransformerLens one.

TransformerLens rewires the model that it wraps. So it is given a twin, with modules of its own and the same tensors,
and the user's model is left as it was. Only analyses run the twin: `edited` hooks the user's own modules.
"""

import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from interp.errors import InputError
from interp.models.adapters.copies import SharedHook, has_hooks, shallow_copy
from interp.models.adapters.kinds import adapter_for
from interp.models.adapters.lens_model import find
from interp.models.adapters.unwrapping import WRAPPERS_TOKENIZERS
from interp.models.adapters.wrapping import wrapped
from interp.models.checkpoints import has_tokenizer
from interp.models.hooks import Callback, hooked
from interp.models.lens import LensModule, inner
from interp.models.model import Model
from interp.models.quantized import require_unquantized
from interp.models.sites import Site
from interp.models.snapshot import snapshot_of
from interp.models.spread import require_resident
from interp.models.support import require_language_model
from interp.models.turns import turn


@dataclass(frozen=True, eq=False)
class _Twin:
    module: LensModule
    made_from: object


_TWINS: WeakKeyDictionary[Any, _Twin] = WeakKeyDictionary()
_EDITS: WeakKeyDictionary[Any, list[tuple[Collection[Site], Callback]]] = WeakKeyDictionary()
_TOKENIZERS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def open_twin(given: Any) -> Model:
    """With the user's hooks, and the edits of any `edited` that the model is in."""
    with turn(given):
        if not has_hooks(given) and not _EDITS.get(given):
            return bare_twin(given)
        twin = adapter_for(_with_users_hooks(given))
        twin.module.headwise_edits = ExitStack()  # never closed: this twin serves one call
        for watched, callback in _EDITS.get(given, ()):
            twin.module.headwise_edits.enter_context(hooked(twin, watched, callback))
        return twin


def is_users_own(given: Any) -> bool:
    """Whether it is a Hugging Face model, and not TransformerLens's."""
    return "transformers" in sys.modules and isinstance(given, sys.modules["transformers"].PreTrainedModel)


def bare_twin(given: Any) -> Model:
    """With none of the user's hooks, and no edit."""
    tokenizer = _tokenizer(given)
    modules = snapshot_of(given)
    stops = str(find(given, "generation_config.eos_token_id"))
    now = modules, given.config.to_json_string(), stops, id(tokenizer), len(tokenizer or ())
    if modules and given in _TWINS and _TWINS[given].made_from == now:
        return adapter_for(_TWINS[given].module)
    _TWINS.pop(given, None)
    _check_whole(given)
    model = wrapped(_name(given), shallow_copy(given)[0], tokenizer)
    if modules and not _holds_copies(model, given):
        _TWINS[given] = _Twin(model, now)
    return adapter_for(model)


@contextmanager
def twins_edited(given: Any, watched: Collection[Site], callback: Callback) -> Iterator[None]:
    """While it lasts, an analysis of the user's model is one of the edited model."""
    edits = _EDITS.setdefault(given, [])
    edits.append((watched, callback))
    try:
        yield
    finally:
        edits.remove((watched, callback))


def _with_users_hooks(given: Any) -> LensModule:
    """`wrapped` runs the model once as it is and once rewired, so a hook that has fired once is being passed by."""
    _check_whole(given)
    copied, hooks = shallow_copy(given, users_hooks=True)
    try:
        twin = wrapped(_name(given), copied, _tokenizer(given))
    except InputError:
        bare_twin(given)  # raises if the hooks are not to blame
        _refuse_passed_by([hook for hook in hooks if hook.calls == 1])
        raise
    _refuse_passed_by([hook for hook in hooks if hook.calls == 1 and hook.has_replaced])
    return twin


def _refuse_passed_by(hooks: list[SharedHook]) -> None:
    if hooks:
        raise InputError(
            f"TransformerLens does not call {hooks[0].path}, so an analysis would leave out your hook on it; make "
            "its change with an Edit, in edited(), or remove the hook"
        )


def _name(given: Any) -> str:
    return given.name_or_path or type(given).__name__


def _check_whole(given: Any) -> None:
    kind = type(given).__name__
    require_language_model(kind)
    if any(type(module).__module__.startswith("transformer_lens") for module in given.modules()):
        raise InputError("TransformerLens has wrapped this model already; pass the TransformerLens model")
    if given.get_output_embeddings() is None:
        raise InputError(f"a {kind} has no unembedding; load it with AutoModelForCausalLM, or the like")
    require_unquantized(given)
    require_resident(given)


def _holds_copies(model: LensModule, given: Any) -> bool:
    """TransformerLens splits some fused weights into copies, which would not follow the user's changes."""
    theirs = {weight.untyped_storage().data_ptr() for weight in given.parameters()}
    own = [weight for weight in inner(model).parameters() if weight.untyped_storage().data_ptr() not in theirs]
    return any(weight.ndim > 1 or weight.any() for weight in own)  # it adds a zero bias to the unembedding


def _tokenizer(given: Any) -> Any:
    """The one that the user attached, or else the one beside the model's files, if those are on this machine."""
    for attached in (WRAPPERS_TOKENIZERS.get(given), getattr(given, "tokenizer", None)):
        if attached is not None:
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
