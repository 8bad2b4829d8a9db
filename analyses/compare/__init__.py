"""Results side by side: on one scale, and with their paired differences."""

from analyses.compare.compute import compare
from analyses.compare.result import Comparison

__all__ = ["Comparison", "compare"]
