"""Linear probes: where a label can be read from the activations, and whether the model uses that direction."""

from analyses.probe.compute import probe

__all__ = ["probe"]
