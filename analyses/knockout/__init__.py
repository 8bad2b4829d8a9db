"""Attention knockout: stop some positions from reading others, and measure what the model loses."""

from analyses.knockout.compute import knockout

__all__ = ["knockout"]
