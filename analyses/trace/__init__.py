"""Causal tracing: put noise on the subject, and find which clean activations bring the answer back."""

from analyses.trace.compute import trace

__all__ = ["trace"]
