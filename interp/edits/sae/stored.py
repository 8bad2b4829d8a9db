"""An SAE as it is found, in whatever layout, before it is checked against a model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Fields = Mapping[str, Any]
Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Stored:
    name: str
    fields: Fields
    """Its config, in SAELens's words."""
    weights: Callable[[], Weights]
    """Reads them, with any fixed scale folded in. That can be a download of gigabytes, so it comes last."""
    may_hide_centring: bool = False
    """Whether it could be a copy of a release whose centring only sae-lens's catalogue knows."""
    encoder: Any = None
    """A `sae_lens.SAE` that computes the features, where its kind is none of ours."""
