"""The largest value of a list, on one head: attention goes to the largest key, and its value is copied."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from analyses.studies.claims import Claim, Support, claims_section
from analyses.studies.common import behaviour, for_testing, span, tally, training_curves, unlearnt, untrained
from analyses.studies.lab import Lab
from analyses.studies.max_list_certified import proof_section
from analyses.studies.routes import heads_of, logits_of, on_pattern, patterns_of, right
from interp.edits.edit import BoundEdit
from interp.edits.operations import Add, Zero
from interp.measure.activations import activations
from interp.measure.weight_circuits import Circuits
from interp.models.sites import Component, Site
from interp.report import figures
from interp.report.section import Section
from interp.report.views import Figure, Table, View
from interp.report.words import counted, listed, percent
from interp.results.effects import Effects
from tasks.max_list import GAPS, VALUES, MaxList
from tasks.training.evaluation import Evaluation, evaluate
from tasks.training.runs import Run

LENGTHS = (2, 3, 4, None)
HEAD = Component(Site("z", 0), 0)

_UNTRAINED = ("untrained steps that rise", "untrained values copied")
_ATTENDS = Claim(
    "the head attends most to a largest value",
    "The share of test lists in which it does",
    0.9,
    "Make attention even: the drop in accuracy",
)
_COPIES = Claim(
    "the OV circuit copies the value attended to",
    "The share of values to which it gives their own highest logit",
    0.5,
    "Force attention to a random place: the share of answers that are the value there",
    0.5,
)

Results = Mapping[tuple[Run, str], Evaluation]
"""By run and kind of list."""


def study(lab: Lab) -> list[Section]:
    lab, tested = for_testing(lab, "values")
    forms: list[dict[str, Any]] = [{"length": length} for length in LENGTHS]
    if "length" in lab.settings or "width" in lab.settings:
        forms = [{}]
    runs = [lab.train("max-list", seed, **form) for form in forms for seed in lab.seeds]
    results = {
        (run, values): evaluate(run, examples=lab.examples(20_000), device=lab.device, values=values)
        for run in runs
        for values in ([*tested.values()] or ["uniform", "close"])
    }
    first = [run for run in runs if run.spec.seed == lab.seeds[0]]
    sections = [_accuracy(results, first), claims_section(runs, lambda run: _evidence(run, lab.examples(2000)))]
    if cast(MaxList, runs[0].task).norm == "none":
        sections.append(proof_section(lab, runs))
    return [*sections, _gaps(results), _circuits(runs, first[-1]), _interventions(lab, runs)]


def _evidence(run: Run, examples: int) -> Support:
    shares = _forced(run, examples)
    _, ov = _matrices(run)
    copied = float((ov.argmax(1) == torch.arange(VALUES)).double().mean())
    lost = shares["right as trained"].less(shares["right with even attention"])
    return {_ATTENDS: (shares["attends to the largest"], lost), _COPIES: (copied, shares["copies a forced value"])}


def _form(run: Run) -> str:
    task = cast(MaxList, run.task)
    return f"length {task.length}" if task.length else f"lengths 1 to {task.width}"


def _accuracy(results: Results, drawn: list[Run]) -> Section:
    table = pd.DataFrame(
        {"lists": _form(run), "values": values, "seed": run.spec.seed, **tally(found)}
        for (run, values), found in results.items()
    )
    clauses = [
        f"on {kind} values, "
        + listed(f"{span(own, percent)} at {form}" for form, own in rows.groupby("lists", sort=False).accuracy)
        for kind, rows in table.groupby("values", sort=False)
    ]
    finding = f"Over {counted(table.seed.nunique(), 'seed')}, test accuracy is, {'; '.join(clauses)}."
    run, values = min(results, key=lambda key: results[key].accuracy)
    caption = (
        "Close values lie within 3 of each other. Short lists are few, so their test sets are small. The tables below "
        f"are of the row with the lowest test accuracy: {_form(run)}, {values} values, seed {run.spec.seed}."
    )
    views = [
        *training_curves({_form(run): run for run in drawn}),
        Table("Test accuracy", table, caption),
        *behaviour(run, results[run, values]),
    ]
    tables = {"accuracy": table, "errors": results[run, values].errors}
    warnings = unlearnt(table.groupby("lists", sort=False).accuracy.min().to_dict())
    return Section("Accuracy", finding, views, warnings, {"lowest_accuracy": table.accuracy.min()}, tables)


def _gaps(results: Results) -> Section:
    counts = pd.concat(found.slices.assign(lists=_form(run), values=values) for (run, values), found in results.items())
    counts["gap"] = pd.Categorical(counts.value, GAPS)
    table = counts.groupby(["gap", "lists"], observed=True)[["examples", "wrong"]].sum().reset_index()
    table["share wrong"] = table.wrong / table.examples
    totals = table.groupby("gap", observed=True)[["examples", "wrong"]].sum()
    missed = [f"{row.wrong:,} of {row.examples:,} at a gap of {gap}" for gap, row in totals.iterrows() if row.wrong]
    finding = f"Over all models, the wrong answers are {listed(missed)}."
    if not missed:
        finding = f"No model is wrong at any gap, in {totals.examples.sum():,} answers."
    caption = "The gap is between the two largest values. Seeds and kinds of value are pooled, so a list can recur."
    views: list[View] = [
        figures.bars("Errors by gap", table, x="gap", y="share wrong", by="lists", caption=caption),
        Table("Counts", table),
    ]
    return Section("By the gap to the runner-up", finding, views, tables={"gaps": table})


def _matrices(run: Run) -> tuple[Float[Tensor, "query key"], Float[Tensor, "key logit"]]:
    """The query is often carried by its position's embedding, so QK has that, and the key has the first position's."""
    config = run.spec.config
    width = cast(MaxList, run.task).width
    values = torch.arange(VALUES)
    batch = run.task.batch(values[:, None].expand(-1, width).numpy())
    q, k = (activations(run.model, batch, f"{HEAD}.{part}")[f"{HEAD}.{part}"] for part in "qk")
    return q[:, -1] @ k[:, 0].T / config.d_head**0.5, torch.matmul(*Circuits.of(run.model).ov(HEAD))


def rising_share(scores: Float[Tensor, "query key"]) -> float:
    """Of the steps from one key's value to the next. The query is in the list, so smaller keys can never be largest."""
    return float((scores.diff() > 0)[torch.ones(VALUES, VALUES - 1).triu().bool()].double().mean())


def _circuit_scores(run: Run) -> tuple[float, int]:
    """The share of QK's steps that rise, and how many values OV copies."""
    qk, ov = _matrices(run)
    return rising_share(qk), int((ov.argmax(1) == torch.arange(VALUES)).sum())


def _circuits(runs: list[Run], drawn: Run) -> Section:
    rows = [(_form(run), run.spec.seed, *_circuit_scores(run), *_circuit_scores(untrained(run))) for run in runs]
    table = pd.DataFrame(rows, columns=["lists", "seed", "steps that rise", "values copied", *_UNTRAINED])
    finding = (
        f"Over {counted(len(table), 'model')}, the QK score rises at {span(table['steps that rise'], percent)} of the "
        f"steps from one key's value to the next (untrained, {span(table[_UNTRAINED[0]], percent)}). OV gives the "
        f"attended value its own highest logit for {span(table['values copied'])} of the {VALUES} values (untrained, "
        f"{span(table[_UNTRAINED[1]])})."
    )
    qk, ov = _matrices(drawn)
    qk = qk - qk.mean(1, keepdim=True)
    which = f"Of {_form(drawn)}, seed {drawn.spec.seed}."
    curve = pd.DataFrame({"key": range(VALUES), "attention score": qk.mean(0), "low": qk.amin(0), "high": qk.amax(0)})
    caption = (
        "QK is from a query at the last position to a key at the first; OV leaves positions out. Steps are counted "
        "from the query's own value up, since the query is in the list."
    )
    band = f"{which} The mean over queries, in a band from the lowest to the highest."
    views: list[View] = [
        _matrix("QK circuit", qk, "key", "query", "attention score", f"{which} Each row is centred."),
        _matrix("OV circuit", ov, "output", "value attended to", "effect on the logit", which),
        figures.lines("Score against the key's value", curve, x="key", y="attention score", caption=band),
        Table("Every model", table, caption),
    ]
    return Section("The QK and OV circuits", finding, views, tables={"circuits": table})


def _matrix(title: str, values: Tensor, across: str, down: str, unit: str, caption: str) -> Figure:
    every = range(VALUES)
    return figures.heatmap(
        title, values, x=every, y=every, x_title=across, y_title=down, value_title=unit, caption=caption
    )


def _interventions(lab: Lab, runs: list[Run]) -> Section:
    table = pd.concat(
        hits.table.assign(lists=_form(run), seed=run.spec.seed, measure=name, share=hits.mean)
        for run in runs
        for name, hits in _forced(run, lab.examples(2000)).items()
    )
    table = table[["lists", "seed", "measure", "share", "low", "high"]].reset_index(drop=True)
    share = table.groupby("measure").share
    finding = (
        f"The head attends most to a largest value in {span(share.get_group('attends to the largest'), percent)} of "
        f"test lists. Forced to attend to a random place, the model answers with the value there in "
        f"{span(share.get_group('copies a forced value'), percent)}; with even attention, it is right in "
        f"{span(share.get_group('right with even attention'), percent)}."
    )
    caption = "The whole model, with positions. A value can be forced that could never be the largest of its list."
    return Section("Checked by forcing attention", finding, [Table("Shares", table, caption)], tables={"forced": table})


def _forced(run: Run, examples: int) -> dict[str, Effects]:
    batch = run.task.data("test", examples)
    lists = batch.prompts
    rng = np.random.default_rng(0)
    places = torch.from_numpy(rng.integers(lists.shape[1], size=(len(lists), 1)))

    def imposed(pattern: Tensor) -> list[BoundEdit]:
        return [on_pattern(head, operation) for head in heads_of(run) for operation in (Zero(), Add(pattern))]

    to_places = imposed((torch.arange(lists.shape[1]) == places).float())
    evenly = imposed(torch.full(lists.shape[1:], 1 / lists.shape[1]))
    chosen = patterns_of(run, batch)[HEAD.site][:, -1, 0].argmax(1, keepdim=True)
    outcomes = {
        "attends to the largest": lists.gather(1, chosen) == batch.answers,
        "copies a forced value": logits_of(run, batch, to_places).argmax(2) == lists.gather(1, places),
        "right as trained": right(logits_of(run, batch), batch),
        "right with even attention": right(logits_of(run, batch, evenly), batch),
    }
    return {name: Effects.of(hits.flatten(), of_share=True) for name, hits in outcomes.items()}
