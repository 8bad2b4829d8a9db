"""Makes data and models. What is named here is public; the modules below are not."""

from tasks.recipe import Recipe
from tasks.task import Task
from tasks.training.evaluation import evaluate, generate
from tasks.training.loop import train
from tasks.training.runs import Run, load

__all__ = ["Recipe", "Run", "Task", "evaluate", "generate", "load", "train"]
