"""The logit lens: what the model would answer after each layer."""

from analyses.lens.compute import lens

__all__ = ["lens"]
