"""Explain one prompt: what the model predicts, and the tokens, heads and neurons that the answer needs."""

from analyses.explain.compute import explain
from analyses.explain.graph import PromptGraph
from analyses.explain.result import Explanation

__all__ = ["Explanation", "PromptGraph", "explain"]
