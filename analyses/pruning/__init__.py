"""Joint pruning. Heads that are each dispensable need not be dispensable together."""

from analyses.pruning.compute import prune_heads

__all__ = ["prune_heads"]
