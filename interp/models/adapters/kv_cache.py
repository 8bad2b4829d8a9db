"""A patch to a private method of a bridge's attention layers, without which it generates wrongly."""

from collections.abc import Callable
from typing import Any

from interp.models.lens import LensModule, is_bridge

CACHE_UPDATE = "_update_kv_cache"
"""The method with which a bridge's attention layers use the KV cache."""


def caching_layers(model: LensModule) -> list[Any]:
    modules = model.original_model.modules() if is_bridge(model) else ()
    return [module for module in modules if hasattr(type(module), CACHE_UPDATE)]


def with_cache_found(update: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Transformers 5.27 passes it as `cache`. TransformerLens 3.9 misses that, and generates from one token alone."""
    return update(*arguments, **{"past_key_values": keywords.get("cache")} | keywords)
