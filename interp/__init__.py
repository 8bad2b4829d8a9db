"""Measures any TransformerLens model. What is named here is public; the modules below are not."""

from interp.data.batch import Batch
from interp.data.datasets import load_dataset
from interp.edits.edit import Edit
from interp.edits.operations import Add, Knockout, Mean, Noise, Project, Resample, Scale, Set, Zero
from interp.edits.sae import load_sae
from interp.errors import InputError
from interp.measure.activations import activations
from interp.measure.edited import edited
from interp.measure.generated import Generated
from interp.measure.selection import read_prompts
from interp.models.config import Config
from interp.models.pretrained import load_pretrained
from interp.report.plotly_figure import PlotlyFigure
from interp.report.report import Report
from interp.report.scores import Scores

__all__ = [
    "Add",
    "Batch",
    "Config",
    "Edit",
    "Generated",
    "InputError",
    "Knockout",
    "Mean",
    "Noise",
    "PlotlyFigure",
    "Project",
    "Report",
    "Resample",
    "Scale",
    "Scores",
    "Set",
    "Zero",
    "activations",
    "edited",
    "load_dataset",
    "load_pretrained",
    "load_sae",
    "read_prompts",
]
