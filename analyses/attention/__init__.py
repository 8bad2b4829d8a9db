"""Attention patterns, for each example and averaged, and scores for what each head attends to."""

from analyses.attention.compute import attention, attention_patterns

__all__ = ["attention", "attention_patterns"]
