"""Sums and differences modulo 97 and 113, as characters, on one layer and two: 24 runs beside their baseline."""

import hashlib
import json
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from analyses.studies.common import behaviour, training_curves
from analyses.studies.lab import QUICK_RECIPE, Lab
from analyses.studies.phrases import harder_slices, would_settle
from interp.report import figures
from interp.report.section import Section
from interp.report.views import Table
from interp.report.words import counted, listed, percent
from interp.results import verdicts
from interp.results.effects import Effects
from tasks.modular import Modular
from tasks.training.evaluation import evaluate
from tasks.training.grid import Grid
from tasks.training.runs import load
from tasks.training.sweep import SweepResult, run_sweep
from tasks.training.sweep_report import by_seed, cell_names, sweep_section

VARIED: dict[str, list[Any]] = {"layers": [1, 2], "op": ["add", "sub"], "p": [97, 113]}
QUICK_VARIED: dict[str, list[Any]] = {"layers": [1], "op": ["add", "sub"], "p": [97]}
BASELINE = {
    Modular("add", 97, layers=1): 0.9774,
    Modular("add", 113, layers=1): 0.9425,
    Modular("sub", 97, layers=1): 0.9555,
    Modular("sub", 113, layers=1): 0.8838,
    Modular("add", 97, layers=2): 0.9859,
    Modular("add", 113, layers=2): 0.9616,
    Modular("sub", 97, layers=2): 0.9737,
    Modular("sub", 113, layers=2): 0.9695,
}
"""Test accuracy in earlier write-ups of the experiment: the mean of three seeds, each of up to 100,000 steps."""
BEATEN = "beaten"
NOT_REACHED = "not reached"
UNCLEAR = "unclear"


def study(lab: Lab) -> list[Section]:
    fixed = (QUICK_RECIPE if lab.quick else {}) | dict(lab.settings)
    varied = {key: values for key, values in (QUICK_VARIED if lab.quick else VARIED).items() if key not in fixed}
    digest = hashlib.sha256(json.dumps(fixed, sort_keys=True).encode()).hexdigest()[:10]
    result = run_sweep(
        Grid("modular", varied, fixed, list(lab.seeds)),
        lab.out / f"set-{digest}" if fixed else lab.out,  # so that runs with other settings do not collide
        workers=0 if lab.quick and lab.workers is None else lab.workers,
        device=lab.device,
        announce=partial(print, flush=True),
    )
    result.require_success()
    return [*_beside_baseline(result), sweep_section(result), _weakest_run(result, lab)]


def _beside_baseline(result: SweepResult) -> list[Section]:
    """Nothing, if the user's settings leave no cell that has a baseline."""
    known = [BASELINE.get(point.spec.task) for point in result.grid.points()]  # type: ignore[call-overload]
    cells = result.cells.assign(baseline=pd.Series(known[:: len(result.grid.seeds)], dtype=float))
    cells = cells.dropna(subset="baseline")
    if not len(cells):
        return []
    names = pd.Series(cell_names(result, cells), cells.index)
    leads = Effects.of(by_seed(result)[cells.index] - cells.baseline.to_numpy()[:, None], names.tolist())
    cells["verdict"], finding = against_baseline(leads)
    finding = (
        f"Mean test accuracy is {percent(cells['mean'].mean())}, against {percent(cells.baseline.mean())}. {finding}"
    )
    errors = pd.concat(
        pd.DataFrame({"setting": names, "share wrong": 1 - cells[column], "model": label})
        for column, label in (("baseline", "baseline"), ("mean", "these runs"))
    )
    about = (
        "The baseline is from earlier write-ups, with the same model size and split sizes and up to 100,000 steps a "
        "run. Here each operand is right-aligned in a field of fixed width. A verdict is a test over the seeds, which "
        "takes the baseline as exact."
    )
    columns = [*result.grid.varied, "mean", "std", "baseline", "verdict"]
    views = [
        Table("Test accuracy and its baseline", cells[columns], about),
        figures.bars("Test errors, beside the baseline's", errors, x="setting", y="share wrong", by="model"),
    ]
    beaten = int((cells.verdict == BEATEN).sum())
    summary = {"beaten": beaten, "settings": len(cells), "baseline": float(cells.baseline.mean())}
    return [Section("Beside the baseline", finding, views, summary=summary, tables={"baseline": cells})]


def against_baseline(leads: Effects) -> tuple[np.ndarray, str]:
    """Each setting's verdict and a sentence on them, from each seed's accuracy less the baseline."""
    shown = verdicts.judge(leads)
    judged = np.select([shown.above(), shown.below()], [BEATEN, NOT_REACHED], UNCLEAR)
    if len(leads.numbers) == 1:
        return judged, "One seed is too few to tell whether the baseline is beaten."
    sentence = f"The baseline is clearly beaten in {(judged == BEATEN).sum()} of {counted(len(judged), 'setting')}"
    for verdict in (NOT_REACHED, UNCLEAR):
        names = [f"({name})" for name in leads.rows.component[judged == verdict]]
        if names:
            sentence += f"; it is {verdict} with {listed(names)}"
    return judged, f"{sentence}{would_settle(verdicts.examples_needed(leads), 'seeds')}."


def _weakest_run(result: SweepResult, lab: Lab) -> Section:
    name = result.runs.run[result.runs.accuracy.idxmin()]
    run = load(result.folder / name)
    evaluation = evaluate(run, device=lab.device)
    wrong = f"{evaluation.wrong:,} of {evaluation.examples:,}"
    finding = f"The run with the lowest test accuracy, {name}, gets {wrong} answers wrong."
    if harder := harder_slices(evaluation.slices, len(result.runs)):
        finding += f" In that run, {harder}."
    views = [
        *training_curves({"weakest run": run}),
        Table("Accuracy by kind of example", evaluation.slices),
        *behaviour(run, evaluation),
    ]
    return Section("What is still wrong", finding, views, summary={"run": name}, tables={"errors": evaluation.errors})
