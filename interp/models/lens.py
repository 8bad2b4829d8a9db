"""All that differs between TransformerLens 3 and 4, and between its kinds of model."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

Model = Any
"""A `HookedTransformer`, a `TransformerBridge`, or another `HookedRootModule`. They share no useful base class."""


def major_version() -> int:
    """Go by this, not by `hasattr`: version 4 raises ImportError for the classes that it removed."""
    return int(version("transformer-lens").split(".")[0])


def is_bridge(model: Model) -> bool:
    return hasattr(model, "original_model")


def inner(model: Model) -> Any:
    """The module that holds the weights and does the work."""
    return model.original_model if is_bridge(model) else model


def is_native(model: Model) -> bool:
    """Made by `boot_native`, which ignores some of its config."""
    return getattr(model.cfg, "architecture", None) == "TransformerLensNative"


def is_hugging_face(model: Model) -> bool:
    """Whether it is a bridge around a Hugging Face model."""
    return is_bridge(model) and not is_native(model) and hasattr(model.original_model, "config")


CACHE_UPDATE = "_update_kv_cache"
"""The method with which a bridge's attention layers use the KV cache."""


def caching_layers(model: Model) -> list[Any]:
    modules = model.original_model.modules() if is_bridge(model) else ()
    return [module for module in modules if hasattr(type(module), CACHE_UPDATE)]


def with_cache_found(update: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Transformers 5.27 passes it as `cache`. TransformerLens 3.9 misses that, and generates from one token alone."""
    return update(*arguments, **{"past_key_values": keywords.get("cache")} | keywords)
