"""All that differs between TransformerLens 3 and 4, and between its kinds of model."""

from importlib.metadata import version
from typing import Any

Model = Any
"""A `HookedTransformer`, a `TransformerBridge`, or another `HookedRootModule`. They share no useful base class."""


def major_version() -> int:
    """Go by this, not by `hasattr`: version 4 raises ImportError for the classes that it removed."""
    return int(version("transformer-lens").split(".")[0])


def is_bridge(model: Model) -> bool:
    return hasattr(model, "original_model")
