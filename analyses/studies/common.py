"""What every study shows of its models: training curves, sample predictions, and errors."""

from collections.abc import Mapping

import pandas as pd

from interp.report import figures
from interp.report.views import Figure, Table, View
from tasks.evaluation import Evaluation, predictions
from tasks.runs import Run


def training_curves(runs: Mapping[str, Run], *, log_x: bool = False) -> list[Figure]:
    """Loss and accuracy against step, for runs by name: on training data too if the runs are few."""
    splits = ("train", "validation") if len(runs) <= 3 else ("validation",)
    curves = pd.concat(
        run.history.rename(columns={f"{split}_loss": "loss", f"{split}_accuracy": "accuracy"}).assign(
            curve=f"{name}, {split}" if len(splits) > 1 else name
        )
        for name, run in runs.items()
        for split in splits
    )
    curves = curves[curves.step > 0] if log_x else curves
    which = "" if len(splits) > 1 else " on validation data"
    return [
        figures.lines(f"Loss{which}", curves, x="step", y="loss", by="curve", log_x=log_x, log_y=True),
        figures.lines(f"Accuracy{which}", curves, x="step", y="accuracy", by="curve", log_x=log_x),
    ]


def behaviour(run: Run, evaluation: Evaluation) -> list[View]:
    """Sample predictions, and the table of the evaluation's errors."""
    found = f"{evaluation.wrong:,} of {evaluation.examples:,} answers are wrong."
    return [
        Table("Sample predictions", predictions(run, run.task.data("test", 8)), "On inputs from the test split."),
        Table(
            "Errors",
            evaluation.errors,
            found + (" The first are shown." if evaluation.wrong > len(evaluation.errors) else ""),
        ),
    ]
