"""The model inside the wrappers that `torch.compile` and peft put round it."""

from typing import Any
from weakref import WeakKeyDictionary

from interp.models.adapters.compiled import uncompiled
from interp.models.merging import adapted_model, is_pefts

WRAPPERS_TOKENIZERS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
"""For a model, the tokenizer that the user attached to its `PeftModel`."""


def unwrapped(given: Any) -> Any:
    given = uncompiled(given)
    if not is_pefts(given) or not hasattr(given, "peft_config"):
        return given
    model = adapted_model(given)
    WRAPPERS_TOKENIZERS[model] = vars(given).get("tokenizer")
    return model
