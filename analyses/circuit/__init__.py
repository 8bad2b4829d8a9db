"""Find a circuit by edge attribution, and prove it by ablating everything else."""

from analyses.circuit.compute import check_circuit, find_circuit
from interp.results.circuit import Circuit

__all__ = ["Circuit", "check_circuit", "find_circuit"]
