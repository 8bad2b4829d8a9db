"""What every study shows of its models: training curves, sample predictions, and errors."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from analyses.studies.lab import Lab
from analyses.studies.phrases import harder_slices
from interp.errors import InputError
from interp.report import figures
from interp.report.scores import Scores
from interp.report.section import Section
from interp.report.views import Figure, Table, View
from interp.report.words import counted, listed, percent
from interp.results.arrays import without_places
from interp.results.intervals import proportion_interval
from tasks.training.evaluation import Evaluation, evaluate, predictions
from tasks.training.runs import Run
from tasks.training.trainer import initial_state

LEARNT = 0.9
"""Below this accuracy, a report warns that the model may have no algorithm to find."""
TRAIN_LONGER = "To train for longer, use --set steps=N."


def untrained(run: Run) -> Run:
    """The model as it was before its first step."""
    return Run(run.spec, run.history[:1], 0, initial_state(run.spec))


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
    if evaluation.wrong > len(evaluation.errors):
        found += " The first are shown."
    return [
        Table("Sample predictions", predictions(run, run.task.data("test", 8)), "On inputs from the test split."),
        Table("Errors", evaluation.errors, found),
    ]


def accuracy_section(lab: Lab, runs: Mapping[int, Run], examples: int) -> Section:
    """Test accuracy of one task's runs by seed, and the weakest one's slices and errors."""
    found = {seed: evaluate(run, examples=lab.examples(examples), device=lab.device) for seed, run in runs.items()}
    table = pd.DataFrame({"seed": seed, **tally(evaluation)} for seed, evaluation in found.items())
    weakest = min(found, key=lambda seed: found[seed].accuracy)
    finding = (
        f"Over {counted(len(table), 'seed')}, test accuracy is {span(table.accuracy, percent)}: "
        f"{span(table.wrong, '{:,}'.format)} wrong of {found[weakest].examples:,}."
    )
    if harder := harder_slices(found[weakest].slices, len(runs)):
        finding += f" For seed {weakest}, {harder}."
    views = [
        *training_curves({f"seed {seed}": run for seed, run in runs.items()}),
        Table(
            "Test accuracy", table, f"The tables below are of seed {weakest}, which has no fewer errors than any other."
        ),
        Table("Accuracy by kind of example", found[weakest].slices),
        *behaviour(runs[weakest], found[weakest]),
    ]
    warnings = unlearnt({f"seed {seed}": evaluation.accuracy for seed, evaluation in found.items()})
    tables = {"accuracy": table, "errors": found[weakest].errors}
    return Section("Accuracy", finding, views, warnings, {"lowest_accuracy": found[weakest].accuracy}, tables)


def tally(evaluation: Evaluation) -> dict[str, float]:
    low, high = proportion_interval(evaluation.examples - evaluation.wrong, evaluation.examples)
    counts = {"examples": evaluation.examples, "wrong": evaluation.wrong}
    return counts | {"accuracy": evaluation.accuracy, "low": low, "high": high}


def unlearnt(accuracies: Mapping[str, float]) -> list[str]:
    """A warning, if some of these models have not learnt their task."""
    weak = [name for name, accuracy in accuracies.items() if accuracy < LEARNT]
    if not weak:
        return []
    return [
        f"Test accuracy is under {LEARNT:.0%} for {listed(weak)}, so there may be little to explain. {TRAIN_LONGER}"
    ]


def analysis_section(title: str, table: str, run: Run, analysis: Callable[[], Scores]) -> Section:
    """An analysis of one run as part of a study, or why it has no result, as when patching finds no gap."""
    try:
        scores = analysis()
    except InputError as error:
        return Section(title, f"Seed {run.spec.seed} gives no result: {error}.")
    finding = f"Seed {run.spec.seed}. {scores.finding}"
    return Section(
        title, finding, scores.views, scores.warnings, scores.summary, {table: without_places(scores.to_frame())}
    )


def for_testing(lab: Lab, *keys: str) -> tuple[Lab, dict[str, Any]]:
    """The lab without the user's settings that change only test data, so that no model is trained again; and those."""
    tested = {key: value for key, value in lab.settings.items() if key in keys}
    return replace(lab, settings={key: value for key, value in lab.settings.items() if key not in keys}), tested


def span(values: pd.Series, written: Callable[[Any], str] = str) -> str:
    """`3 to 5`, or `3` if that is all."""
    if values.isna().all():
        return "not measured"
    return " to ".join(dict.fromkeys([written(values.min()), written(values.max())]))
