"""Weight analysis: QK and OV circuits, copying, composition between heads, and position embeddings."""

from analyses.weights.compute import ov_circuit, qk_circuit, weights

__all__ = ["ov_circuit", "qk_circuit", "weights"]
