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


CACHE_UPDATE = "_update_kv_cache"
"""The method with which a bridge's attention layers use the KV cache."""


def caching_layers(model: Model) -> list[Any]:
    modules = model.original_model.modules() if is_bridge(model) else ()
    return [module for module in modules if hasattr(type(module), CACHE_UPDATE)]


def with_cache_found(update: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Transformers 5.27 passes it as `cache`. TransformerLens 3.9 misses that, and generates from one token alone."""
    return update(*arguments, **{"past_key_values": keywords.get("cache")} | keywords)
