"""A sweep's means, spreads and curves."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from interp.report import figures
from interp.report.findings import named
from interp.report.section import Section
from interp.report.views import Figure, Table, View
from interp.report.words import counted, number, percent
from interp.results import verdicts
from interp.results.effects import Effects
from tasks.training.sweep import SweepResult

TABLES = ("results", "cells", "histories")
_CURVES = 14
"""More lines than this cannot be told apart."""
_NAMES = {"accuracy": "accuracy", "bleu": "BLEU"}


def sweep_section(result: SweepResult) -> Section:
    runs = result.runs
    cells = result.cells
    failed = result.failed
    finished = runs.drop(failed.index)
    views: list[View] = [
        Table(
            f"Test {_NAMES[result.measure]}",
            cells,
            "Over the seeds that finished; std is their sample standard deviation.",
        ),
        *(_figures(result) if len(finished) else []),
        Table("Runs", runs.drop(columns=["run", "error"]), "Seconds are of training, and empty for a resumed run."),
    ]
    warnings = list(result.warnings)
    if len(failed):
        views.append(Table("Failures", failed[["run", "error"]]))
        warnings.append(f"{len(failed)} of {counted(len(runs), 'run')} failed, and the means leave them out.")
    cpu_seconds = None
    if runs.cpu_seconds.notna().all():
        cpu_seconds = round(float(runs.cpu_seconds.sum()), 2)
    summary = {
        "task": result.grid.task,
        "grid": {key: list(dict.fromkeys(runs[key].tolist())) for key in result.grid.varied},
        "set": {key: str(value) for key, value in result.grid.fixed.items()},
        "seeds": list(result.grid.seeds),
        "runs": len(runs),
        "failed": len(failed),
        result.measure: float(finished[result.measure].mean()) if len(finished) else None,
        "cpu_seconds": cpu_seconds,
    }
    tables = dict(zip(TABLES, (runs, cells, result.histories), strict=True))
    return Section("Sweep", _finding(result), views, warnings, summary, tables)


def cell_names(result: SweepResult, table: pd.DataFrame) -> list[str]:
    """The varied settings of each row, as in `op=add, p=97`."""
    rows = table.to_dict("records")
    return [", ".join(f"{key}={row[key]}" for key in result.grid.varied) or result.grid.task for row in rows]


def by_seed(result: SweepResult) -> Float[np.ndarray, "setting seed"]:
    """The measure on test data; NaN where a run failed."""
    return result.runs[result.measure].to_numpy(float).reshape(-1, len(result.grid.seeds))


def best_setting(scores: Effects) -> str:
    """A sentence on whether the setting with the highest mean leads the others, paired by seed."""
    if len(scores.numbers) == 1:
        return "One seed is too few to tell which setting is best."
    ranking = verdicts.rank(scores)
    if not ranking.rivals:
        return "The last is clearly the best."
    rivals = named(scores.rows.iloc[ranking.rivals], lambda row: f"({row.component})", 2)
    needed = verdicts.examples_to_separate(scores, ranking)
    between = "that" if len(ranking.rivals) == 1 else "the first two"
    advice = "" if needed is None else f"; about {needed:,} seeds would settle {between}"
    return f"The lead of the last over {rivals} is unclear{advice}."


def _finding(result: SweepResult) -> str:
    values = result.runs[result.measure].dropna()
    cells = result.cells.dropna(subset="mean")
    written = percent if result.measure == "accuracy" else number
    if not len(values):
        return "No run finished."
    overall = f"Mean test {_NAMES[result.measure]} is {written(values.mean())} over {counted(len(values), 'run')}"
    if len(values) == 1:
        return f"{overall}."
    if len(cells) == 1:
        return f"{overall}, from {written(values.min())} to {written(values.max())}."
    if cells["mean"].nunique() == 1:
        return f"{overall}, the same for every setting."
    ends = cells.loc[[cells["mean"].idxmin(), cells["mean"].idxmax()]]
    low, high = (f"{written(mean)} ({name})" for mean, name in zip(ends["mean"], cell_names(result, ends), strict=True))
    scores = Effects.of(by_seed(result)[cells.index], cell_names(result, cells))
    return f"{overall}. The mean of a setting ranges from {low} to {high}. {best_setting(scores)}"


def _figures(result: SweepResult) -> list[Figure]:
    cells = result.cells.dropna(subset="mean")
    cells = cells.assign(setting=cell_names(result, cells))
    missed = cells.assign(error=1 - cells["mean"], low=1 - cells.highest, high=1 - cells.lowest)
    spread = "The mean over seeds, with the lowest and the highest."
    drawn: list[Figure] = [
        figures.bars("Test errors", missed, x="setting", y="error", y_title="share wrong", caption=spread)
    ]
    if result.measure == "bleu":
        scored = cells.assign(low=cells.lowest, high=cells.highest)
        drawn = [figures.bars("Test BLEU", scored, x="setting", y="mean", y_title="BLEU", caption=spread)]
    if len(cells) > _CURVES:
        spread += f" Only the {_CURVES} settings with the highest means are drawn; histories.csv has all."
    setting_of = dict(zip(result.runs.run, cell_names(result, result.runs), strict=True))
    histories = result.histories.assign(setting=result.histories.run.map(setting_of))
    histories = histories[histories.setting.isin(cells.nlargest(_CURVES, "mean").setting)]
    for column in ("validation_accuracy", "validation_loss", "train_loss"):
        name = column.replace("_", " ")
        curves = histories.groupby(["setting", "step"], sort=False)[column].agg(**{name: "mean"}, low="min", high="max")
        drawn.append(
            figures.lines(
                name.capitalize(),
                curves.reset_index(),
                x="step",
                y=name,
                by="setting",
                log_y=column.endswith("loss"),
                caption=spread,
            )
        )
    return drawn
