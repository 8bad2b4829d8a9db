"""Activation and path patching: move activations between a clean and a corrupt run."""

from analyses.patch.compute import patch

__all__ = ["patch"]
