"""A sparse autoencoder's features: which of them the answer depends on, what they respond to, and what they promote."""

from analyses.features.compute import features

__all__ = ["features"]
