"""The larger of two five-digit numbers: one head against four, and the heads that compare and copy."""

from collections.abc import Mapping
from typing import cast

import numpy as np
import pandas as pd
import torch

from analyses.ablate import ablate
from analyses.patch import patch
from analyses.studies.claims import claims_section
from analyses.studies.common import analysis_section, behaviour, for_testing, span, tally, training_curves, unlearnt
from analyses.studies.lab import Lab
from analyses.studies.routes import Route, route_evidence, routes_section
from interp.data.batch import Batch
from interp.report import figures
from interp.report.section import Section
from interp.report.views import Table
from interp.report.words import counted, percent
from tasks.max_digits import DIGITS, FIRST, SECOND, MaxDigits, shared_digits
from tasks.task import number
from tasks.training.evaluation import Evaluation, evaluate
from tasks.training.runs import Run

UNIFORM = "uniform"
_MEANINGS = (
    "Each route starts at the queries that give the answer's digits. First and second number: to that number's digit "
    "in the same place. Compare: to both, at the first place where they differ. Recall: from later places, back to "
    "the query of that one. Copy: from later places, to the larger number's digit."
)
_CLAIMS = {
    "compare": "a head reads the digits at the first place where the numbers differ",
    "recall": "a head looks back to the place that decided which number is larger",
    "copy": "after that place, a head reads the larger number's digit",
}


def study(lab: Lab) -> list[Section]:
    lab, tested = for_testing(lab, "shared")
    lab.reserve("scored")
    runs = [lab.train("max-digits", seed) for seed in lab.seeds]
    small = [lab.train("max-digits", seed, layers=1, heads=1) for seed in lab.seeds]
    run = runs[0]
    early = lab.train("max-digits", scored="before")
    compared = runs if small[0].spec == run.spec else [*runs, *small]
    results = {
        (each, shared): evaluate(
            each, examples=lab.examples(5000), device=lab.device, shared=None if shared == UNIFORM else shared
        )
        for each in compared
        for shared in [UNIFORM, *(tested.values() or map(str, range(DIGITS)))]
    }
    count = lab.examples(1000) // DIGITS
    inputs = np.concatenate([run.task_with(shared=n).data("test", count).inputs.numpy() for n in range(DIGITS)])
    mixed = run.task.batch(inputs)
    pairs = run.task.pairs("test", lab.examples(500))
    return [
        _sizes(results, compared),
        claims_section(runs, lambda each: route_evidence(each, mixed, digit_routes(mixed), _CLAIMS)),
        analysis_section(
            "Each head and MLP ablated", "ablation", run, lambda: ablate(run.model, mixed, components="all")
        ),
        routes_section(run, mixed, digit_routes(mixed), _MEANINGS),
        analysis_section("Each head patched", "patching", run, lambda: patch(run.model, pairs)),
        _too_early(lab, early),
    ]


def digit_routes(batch: Batch) -> dict[str, Route]:
    inputs = batch.prompts.numpy()
    size = batch.prompts.shape[1] + DIGITS - 1
    query = torch.arange(size)[:, None]
    key = torch.arange(size)
    place = query - (inputs.shape[1] - 1)  # of the digit that a query gives
    shared = torch.from_numpy(shared_digits(inputs))[:, None, None]
    larger = np.where(number(inputs[:, FIRST]) >= number(inputs[:, SECOND]), FIRST.start, SECOND.start)
    first, second = ((place >= 0) & (key == side.start + place) for side in (FIRST, SECOND))
    return {
        "first number": first.expand(len(batch), -1, -1),
        "second number": second.expand(len(batch), -1, -1),
        "compare": (place == shared) & (first | second),
        "recall": (place > shared) & (key == inputs.shape[1] - 1 + shared),
        "copy": (place > shared) & (key == torch.from_numpy(larger)[:, None, None] + place),
    }


def _size(run: Run) -> str:
    task = cast(MaxDigits, run.task)
    return f"{counted(task.layers, 'layer')} of {counted(task.heads, 'head')}"


def _sizes(results: Mapping[tuple[Run, str], Evaluation], runs: list[Run]) -> Section:
    table = pd.DataFrame(
        {"model": _size(run), "seed": run.spec.seed, "shared digits": shared, **tally(found)}
        for (run, shared), found in results.items()
    )
    sentences = []
    for size, rows in table.groupby("model", sort=False):
        uniform = rows[rows["shared digits"] == UNIFORM]
        sharing = rows[rows["shared digits"] != UNIFORM]
        sentences.append(
            f"With {size} ({counted(len(uniform), 'seed')}), test accuracy is {span(uniform.accuracy, percent)} on "
            f"uniform pairs, and {span(sharing.accuracy, percent)} on pairs that share "
            f"{span(sharing['shared digits'])} leading digits."
        )
    names = {run: f"{_size(run)}, seed {run.spec.seed}" for run in runs}
    run, shared = min(results, key=lambda key: results[key].accuracy)
    drawn = table.assign(run=[names[each] for each, _ in results])
    caption = f"The tables below are of the row with the lowest test accuracy: {names[run]}, shared digits: {shared}."
    views = [
        *training_curves({name: each for each, name in names.items()}),
        figures.bars("Accuracy by shared leading digits", drawn, x="shared digits", y="accuracy", by="run"),
        Table("Test accuracy", table, caption),
        *behaviour(run, results[run, shared]),
    ]
    warnings = unlearnt({names[runs[0]]: results[runs[0], UNIFORM].accuracy})
    tables = {"accuracy": table, "errors": results[run, shared].errors}
    return Section("Accuracy", " ".join(sentences), views, warnings, tables=tables)


def _too_early(lab: Lab, run: Run) -> Section:
    """Knowing only the first number, no answer is likelier than that number, which is right when it is the larger."""
    examples = lab.examples(5000)
    found = evaluate(run, examples=examples, device=lab.device)
    batch = run.task.data("test", examples)
    limit = float((batch.prompts[:, FIRST] == batch.answers).all(1).double().mean())
    measured = tally(found)
    finding = (
        f"Scored before the second number is visible, seed {run.spec.seed} is right on {percent(found.accuracy)} of "
        f"test pairs (95% interval {percent(measured['low'])} to {percent(measured['high'])}). A causal model cannot "
        f"read ahead, and the best blind rule, to repeat the first number, is right on {percent(limit)} of them."
    )
    views = [*training_curves({"scored before": run}), *behaviour(run, found)]
    return Section("Scored too early", finding, views, summary={"accuracy": found.accuracy, "blind_rule": limit})
