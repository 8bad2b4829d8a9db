"""Routing: which experts each token is sent to."""

from analyses.routing.compute import routing

__all__ = ["routing"]
