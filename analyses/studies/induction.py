"""Induction heads in a two-layer attention-only model: which they are, what feeds them, and when they form."""

import pandas as pd
import torch

from analyses.ablate import ablate_heads
from analyses.studies.claims import Claim, claims_section
from analyses.studies.common import accuracy_section, analysis_section, span
from analyses.studies.lab import Lab
from analyses.studies.routes import Route, attention_along, cut, heads_of, patterns_of, route_evidence, routes_section
from analyses.weights import weights
from interp.data.batch import Batch
from interp.models.tokens import PAD
from interp.report import figures
from interp.report.views import Section, Table, View
from interp.report.words import counted, listed, number, percent
from tasks.induction import Induction
from tasks.training.runs import Run

PREVIOUS, INDUCTION = "previous token", "induction"
FORMED = 0.5
"""A head has formed once it gives a route this share of its attention; a model, once it has this accuracy."""

_MEANINGS = (
    "Previous token: from each token to the one before. Induction: from a token to those that follow its earlier "
    "copies."
)
_CLAIMS = {
    PREVIOUS: "a head attends to the previous token",
    INDUCTION: "a head attends to what followed an earlier copy of its token",
}
_COMPOSES = Claim(
    "induction attention depends on the previous-token heads of layer 0",
    "The most induction attention of any head in layer 1",
    FORMED,
    "Cut attention to the previous token in layer 0: the drop in that attention",
    0.2,
)


def study(lab: Lab) -> list[Section]:
    runs = {seed: lab.train("induction", seed) for seed in lab.seeds}
    run = runs[lab.seeds[0]]
    test = run.task.data("test", lab.examples(1000))
    return [
        accuracy_section(lab, runs, 10_000),
        claims_section(runs.values(), lambda each: _evidence(each, test)),
        analysis_section("Each head ablated", "ablation", run, lambda: ablate_heads(run.model, test)),
        routes_section("Where the heads look", run, test, induction_routes(test), _MEANINGS),
        _composition(run, test),
        _formation(list(runs.values()), test[: lab.examples(200)]),
    ]


def induction_routes(batch: Batch) -> dict[str, Route]:
    tokens = batch.feed(Induction().config()).tokens
    real, places = (tokens != PAD)[:, :, None], torch.arange(tokens.shape[1])
    copies = real & (tokens[:, :, None] == tokens[:, None]) & (places < places[:, None])
    return {PREVIOUS: real & (places == places[:, None] - 1), INDUCTION: torch.nn.functional.pad(copies, (1, -1))}


def _evidence(run: Run, batch: Batch) -> dict[Claim, tuple[float, float]]:
    _, trained, damaged = _induction_under_cut(run, batch).nlargest(1, "as trained").iloc[0]
    return route_evidence(run, batch, induction_routes(batch), _CLAIMS) | {_COMPOSES: (trained, trained - damaged)}


def _induction_under_cut(run: Run, batch: Batch) -> pd.DataFrame:
    """An induction head finds its key by the token before it, which an earlier head must have moved there."""
    routes, heads = induction_routes(batch), heads_of(run)
    early, late = ([head for head in heads if head.site.layer == layer] for layer in (0, 1))
    before = patterns_of(run, batch)
    after = patterns_of(run, batch, cut(dict.fromkeys(early, routes[PREVIOUS])))
    return pd.DataFrame(
        [(str(head), *(attention_along(seen, head, routes[INDUCTION]) for seen in (before, after))) for head in late],
        columns=["component", "as trained", "after the cut"],
    )


def _composition(run: Run, batch: Batch) -> Section:
    table = _induction_under_cut(run, batch)
    head, trained, damaged = table.loc[table["as trained"].idxmax()]
    pairs = weights(run.model).tables["composition"]
    strongest = pairs[pairs.receiver == head].nlargest(1, "score").iloc[0]
    finding = (
        f"For seed {run.spec.seed}, {head} has the most induction attention, {percent(trained)}; with attention to the "
        f"previous token cut in layer 0, it has {percent(damaged)}. By the weights, its strongest input is from "
        f"{strongest.sender} into its {strongest.into} ({number(strongest.score, 2)}, where unrelated heads score "
        f"about {number(run.spec.config.d_model**-0.5, 2)})."
    )
    drawn = table.melt("component", var_name="model", value_name="induction attention")
    views: list[View] = [
        figures.bars("Induction attention", drawn, x="component", y="induction attention", by="model"),
        Table("Composition", pairs.sort_values("score", ascending=False)),
    ]
    return Section("What feeds layer 1", finding, views, tables={"cut": table, "composition": pairs})


def _formation(runs: list[Run], batch: Batch) -> Section:
    routes, rows = induction_routes(batch), []
    for run in runs:
        for step in run.steps:
            patterns = patterns_of(run.at(step), batch)
            rows += [
                (run.spec.seed, step, str(head), name, attention_along(patterns, head, route))
                for head in heads_of(run)
                for name, route in routes.items()
            ]
    table = pd.DataFrame(rows, columns=["seed", "step", "component", "route", "attention"])
    reached = table[table.attention >= FORMED].groupby(["seed", "route"]).step.min()
    steps = pd.DataFrame(
        {
            "seed": run.spec.seed,
            **{name: reached.get((run.spec.seed, name)) for name in routes},
            "accuracy": next(iter(run.history.step[run.history.validation_accuracy >= FORMED]), None),
        }
        for run in runs
    ).astype("Int64")
    events = {
        PREVIOUS: f"a head first gives {FORMED:.0%} of its attention to the previous token",
        INDUCTION: "one does so to induction",
        "accuracy": f"validation accuracy reaches {FORMED:.0%}",
    }
    timeline = listed(f"{event} {_when(steps[column])}" for column, event in events.items())
    finding = f"Over {counted(len(runs), 'seed')}, {timeline}."
    best = table.groupby(["route", "seed", "step"], sort=False).attention.max().reset_index()
    best["curve"] = best.route + ", seed " + best.seed.astype(str)
    first = table[table.seed == runs[0].spec.seed]
    views = [
        figures.lines("The strongest head on each route", best, x="step", y="attention", by="curve"),
        *(
            figures.lines(f"Seed {runs[0].spec.seed}: {name}", own, x="step", y="attention", by="component")
            for name, own in first.groupby("route", sort=False)
        ),
        Table("First steps", steps, "Of those at which a checkpoint was kept; empty if it never happened."),
    ]
    return Section("When the heads form", finding, views, tables={"formation": table, "first-steps": steps})


def _when(steps: pd.Series) -> str:
    if not steps.count():
        return "at no step"
    return f"at step {span(steps)}" + (f" (on {counted(steps.count(), 'seed')})" if steps.hasnans else "")
