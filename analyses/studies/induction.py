"""Induction heads in a two-layer attention-only model: which they are, what feeds them, and when they form."""

import pandas as pd
import torch

from analyses.ablate import ablate_heads
from analyses.studies.claims import Claim, Support, claims_section
from analyses.studies.common import accuracy_section, analysis_section, span
from analyses.studies.lab import Lab
from analyses.studies.phrases import cost
from analyses.studies.routes import Route, attention_along, cut, heads_of, patterns_of, route_evidence, routes_section
from analyses.weights import weights
from interp.data.batch import Batch
from interp.models.sites import Component
from interp.models.tokens import PAD
from interp.report import figures
from interp.report.section import Section
from interp.report.views import Table, View
from interp.report.words import counted, listed, number, percent
from interp.results import verdicts
from interp.results.effects import Effects
from tasks.induction import Induction
from tasks.training.runs import Run

PREVIOUS = "previous token"
INDUCTION = "induction"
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
    "The induction attention of the head of layer 1 that has most on validation lists",
    FORMED,
    "Cut attention to the previous token in layer 0: the drop in that attention",
    0.2,
)


def study(lab: Lab) -> list[Section]:
    runs = {seed: lab.train("induction", seed) for seed in lab.seeds}
    run = runs[lab.seeds[0]]
    test = run.task.data("test", lab.examples(1000))
    validation = run.task.data("validation", lab.examples(200))
    return [
        accuracy_section(lab, runs, 10_000),
        claims_section(runs.values(), lambda each: _evidence(each, test, validation)),
        analysis_section("Each head ablated", "ablation", run, lambda: ablate_heads(run.model, test)),
        routes_section(run, test, induction_routes(test), _MEANINGS),
        _composition(run, test, validation),
        _formation(list(runs.values()), test[: lab.examples(200)]),
    ]


def induction_routes(batch: Batch) -> dict[str, Route]:
    tokens = batch.feed(Induction().config()).tokens
    real = (tokens != PAD)[:, :, None]
    places = torch.arange(tokens.shape[1])
    copies = real & (tokens[:, :, None] == tokens[:, None]) & (places < places[:, None])
    return {PREVIOUS: real & (places == places[:, None] - 1), INDUCTION: torch.nn.functional.pad(copies, (1, -1))}


def _evidence(run: Run, batch: Batch, validation: Batch) -> Support:
    chosen = [_chosen_head(run, validation)]
    trained, damaged = (each.take(chosen) for each in _induction_under_cut(run, batch))
    return route_evidence(run, batch, induction_routes(batch), _CLAIMS) | {_COMPOSES: (trained, trained.less(damaged))}


def _layer(run: Run, layer: int) -> list[Component]:
    return [head for head in heads_of(run) if head.site.layer == layer]


def _chosen_head(run: Run, validation: Batch) -> int:
    """The number of the head in layer 1 with the most induction attention."""
    route = induction_routes(validation)[INDUCTION]
    return int(attention_along(patterns_of(run, validation), _layer(run, 1), route).mean.argmax())


def _induction_under_cut(run: Run, batch: Batch) -> tuple[Effects, Effects]:
    """Each head of layer 1, as trained and after the cut.

    An induction head finds its key by the token before it, which an earlier head must have moved there.
    """
    routes = induction_routes(batch)
    late = _layer(run, 1)
    before = patterns_of(run, batch)
    after = patterns_of(run, batch, cut(dict.fromkeys(_layer(run, 0), routes[PREVIOUS])))
    return attention_along(before, late, routes[INDUCTION]), attention_along(after, late, routes[INDUCTION])


def _composition(run: Run, batch: Batch, validation: Batch) -> Section:
    trained, damaged = _induction_under_cut(run, batch)
    table = trained.rows.assign(**{"as trained": trained.mean, "after the cut": damaged.mean})
    chosen = _chosen_head(run, validation)
    head = table.component[chosen]
    pairs = weights(run.model).tables["composition"]
    strongest = pairs[pairs.receiver == head].nlargest(1, "score").iloc[0]
    finding = (
        f"For seed {run.spec.seed}, {head}, chosen on validation lists, gives {percent(trained.mean[chosen])} of its "
        "attention to induction. Cutting attention to the previous token in layer 0 "
        f"{cost(trained.less(damaged).take([chosen]), 'that attention')}. By the weights, its strongest input is from "
        f"{strongest.sender} into its {strongest.into} ({number(strongest.score, 2)}, where unrelated heads score "
        f"about {number(run.spec.config.d_model**-0.5, 2)})."
    )
    drawn = table.melt("component", var_name="model", value_name="induction attention")
    views: list[View] = [
        figures.bars("Induction attention", drawn, x="component", y="induction attention", by="model"),
        Table("Composition", pairs.sort_values("score", ascending=False)),
    ]
    return Section("What feeds layer 1", finding, views, tables={"cut": table, "composition": pairs})


def _attention_by_step(run: Run, batch: Batch) -> pd.DataFrame:
    routes = induction_routes(batch)
    heads = heads_of(run)
    tables = []
    for step in run.steps:
        patterns = patterns_of(run.at(step), batch)
        for name, route in routes.items():
            attention = attention_along(patterns, heads, route)
            formed = verdicts.judge(attention, len(run.steps) * len(routes) * len(heads)).above(FORMED)
            place = {"seed": run.spec.seed, "step": step, "component": attention.rows.component, "route": name}
            tables.append(pd.DataFrame(place | {"attention": attention.mean, "formed": formed}))
    return pd.concat(tables)


def _formation(runs: list[Run], batch: Batch) -> Section:
    table = pd.concat([_attention_by_step(run, batch) for run in runs], ignore_index=True)
    reached = table[table.formed].groupby(["seed", "route"]).step.min()
    steps = pd.DataFrame(
        {
            "seed": run.spec.seed,
            **{name: reached.get((run.spec.seed, name)) for name in (PREVIOUS, INDUCTION)},
            "accuracy": next(iter(run.history.step[run.history.validation_accuracy >= FORMED]), None),
        }
        for run in runs
    ).astype("Int64")
    events = {
        PREVIOUS: f"a head clearly gives over {FORMED:.0%} of its attention to the previous token",
        INDUCTION: "one does so to induction",
        "accuracy": f"validation accuracy reaches {FORMED:.0%}",
    }
    timeline = listed(f"{event} {_when(steps[column])}" for column, event in events.items())
    finding = f"Over {counted(len(runs), 'seed')}, {timeline}."
    best = table.groupby(["route", "seed", "step"], sort=False).attention.max().reset_index()
    best["curve"] = best.route + ", seed " + best.seed.astype(str)
    first = table[table.seed == runs[0].spec.seed]
    views = [
        figures.lines("The most attention of any head on each route", best, x="step", y="attention", by="curve"),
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
    text = f"first at step {span(steps)}"
    if steps.hasnans:
        text += f" (on {counted(steps.count(), 'seed')})"
    return text
