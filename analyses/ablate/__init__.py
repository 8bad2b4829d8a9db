"""Ablation: remove heads, MLPs or neurons, and measure what the model loses."""

from analyses.ablate.compute import ablate, ablate_heads
from analyses.ablate.context import ablated
from analyses.pruning.compute import prune_heads

__all__ = ["ablate", "ablate_heads", "ablated", "prune_heads"]
