"""The graph of one prompt: from embeddings through neurons to the answer."""

from analyses.explain.graph.compute import neuron_graph
from analyses.explain.graph.result import PromptGraph

__all__ = ["PromptGraph", "neuron_graph"]
