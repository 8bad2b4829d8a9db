"""TransformerLens's objects as they come, before they are opened."""

from importlib.metadata import version
from typing import Any

LensModule = Any
"""A `HookedTransformer`, a `TransformerBridge`, or another `HookedRootModule`. They share no useful base class."""


def major_version() -> int:
    """Go by this, not by `hasattr`: version 4 raises ImportError for the classes that it removed."""
    return int(version("transformer-lens").split(".")[0])


def is_bridge(model: LensModule) -> bool:
    return hasattr(model, "original_model")


def inner(model: LensModule) -> Any:
    """The module that holds the weights and does the work."""
    return model.original_model if is_bridge(model) else model
