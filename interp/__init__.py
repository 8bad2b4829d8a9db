"""Measures any TransformerLens model. What is named here is public; the modules below are not."""

from interp.config import Config
from interp.context import edited
from interp.data import Batch
from interp.datasets import load_dataset
from interp.edits.edit import Edit
from interp.edits.operations import Add, Knockout, Mean, Noise, Project, Resample, Scale, Zero
from interp.errors import InputError
from interp.lens.pretrained import load_pretrained
from interp.named_activations import activations
from interp.prompts import read_prompts
from interp.report.page import Report
from interp.scores import Scores

__all__ = [
    "Add",
    "Batch",
    "Config",
    "Edit",
    "InputError",
    "Knockout",
    "Mean",
    "Noise",
    "Project",
    "Report",
    "Resample",
    "Scale",
    "Scores",
    "Zero",
    "activations",
    "edited",
    "load_dataset",
    "load_pretrained",
    "read_prompts",
]
