"""The effect of any edits of the user's own."""

from analyses.measure.compute import measure

__all__ = ["measure"]
