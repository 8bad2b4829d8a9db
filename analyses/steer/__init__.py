"""Directions from clean and corrupt pairs: where swapping one changes the answer, and what adding it does."""

from analyses.steer.compute import steer

__all__ = ["steer"]
