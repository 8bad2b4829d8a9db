"""Headwise: which parts of a transformer matter, and why. `import headwise as hw` gives the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from analyses.ablate import ablate, ablate_heads, ablated, prune_heads
from analyses.attention import attention, attention_patterns
from analyses.attribute import attribute
from analyses.circuit import Circuit, check_circuit, find_circuit
from analyses.cli.task_package import require_our_tasks
from analyses.compare import Comparison, compare
from analyses.explain import Explanation, PromptGraph, explain
from analyses.features import features
from analyses.knockout import knockout
from analyses.lens import lens
from analyses.measure import measure
from analyses.patch import patch
from analyses.probe import probe
from analyses.report import report
from analyses.routing import routing
from analyses.steer import steer
from analyses.trace import trace
from analyses.weights import ov_circuit, qk_circuit, weights
from headwise.generation import generate
from interp import (
    Add,
    Batch,
    Config,
    Edit,
    Generated,
    InputError,
    Knockout,
    Mean,
    Noise,
    PlotlyFigure,
    Project,
    Report,
    Resample,
    Scale,
    Scores,
    Set,
    Zero,
    activations,
    edited,
    load_dataset,
    load_pretrained,
    load_sae,
    read_prompts,
)

if TYPE_CHECKING:
    from tasks import Recipe, Run, Task, evaluate, load, train

_OF_TASKS = ("Recipe", "Run", "Task", "evaluate", "load", "train")

__all__ = [
    "Add",
    "Batch",
    "Circuit",
    "Comparison",
    "Config",
    "Edit",
    "Explanation",
    "Generated",
    "InputError",
    "Knockout",
    "Mean",
    "Noise",
    "PlotlyFigure",
    "Project",
    "PromptGraph",
    "Recipe",
    "Report",
    "Resample",
    "Run",
    "Scale",
    "Scores",
    "Set",
    "Task",
    "Zero",
    "ablate",
    "ablate_heads",
    "ablated",
    "activations",
    "attention",
    "attention_patterns",
    "attribute",
    "check_circuit",
    "compare",
    "edited",
    "evaluate",
    "explain",
    "features",
    "find_circuit",
    "generate",
    "knockout",
    "lens",
    "load",
    "load_dataset",
    "load_pretrained",
    "load_sae",
    "measure",
    "ov_circuit",
    "patch",
    "probe",
    "prune_heads",
    "qk_circuit",
    "read_prompts",
    "report",
    "routing",
    "steer",
    "trace",
    "train",
    "weights",
]


def __getattr__(name: str) -> Any:
    """`tasks` is imported on first use, so that a user's own tasks.py does no harm to all the rest."""
    if name not in _OF_TASKS:
        raise AttributeError(f"module 'headwise' has no attribute {name!r}")
    require_our_tasks()
    return getattr(import_module("tasks"), name)


def __dir__() -> list[str]:
    return __all__
