"""A route is the attention that some step of an algorithm would need: measure who has it, then cut it.

Attention alone is no evidence that a head uses what it looks at, so a study names a head by both numbers.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from analyses.studies.claims import Claim
from analyses.studies.common import untrained
from interp.backends.backend import Backend
from interp.data.batch import Batch
from interp.data.repeats import example_numbers
from interp.edits.edit import BoundEdit
from interp.edits.operations import Operation, Tokens, without_keys
from interp.measure.metrics import ACCURACY
from interp.measure.recording import outcomes, recorded
from interp.measure.sweep import sweep
from interp.models.sites import Component, Site, components
from interp.report import figures
from interp.report.views import Section, Table
from interp.report.words import listed, percent, with_interval
from interp.results.intervals import PairedProportions
from tasks.training.runs import Run, backend_for

Route = Bool[Tensor, "row query key"]
Pattern = Float[Tensor, "row query head key"]

FOLLOWS = 0.2
"""A head follows a route if it gives it this much more than an even share of its attention."""
EVERY_HEAD = "all heads"


@dataclass(frozen=True, eq=False)
class Cut(Operation):
    """A knockout whose keys depend on the example and the query. With no key left, the head reads nothing."""

    route: Route

    @property
    def per_example(self) -> bool:
        return True

    def apply(self, x: Tensor, tokens: Tokens) -> Tensor:
        example = tokens.example if len(self.route) > 1 else 0
        return without_keys(x, self.route.to(x.device)[example, tokens.position, : x.shape[1]])


def cut(routes: Mapping[Component, Route]) -> list[BoundEdit]:
    return [on_pattern(head, Cut(route)) for head, route in routes.items()]


def on_pattern(head: Component, operation: Operation) -> BoundEdit:
    return BoundEdit((Component(head.site.at("pattern"), head.head),), operation)


def patterns_of(run: Run, batch: Batch, edits: Sequence[BoundEdit] = ()) -> dict[Site, Pattern]:
    """Every layer's patterns, under its `z` site."""
    found = recorded(_backend(run, batch), batch, {head.site.at("pattern") for head in heads_of(run)}, edits)
    return {site.at("z"): pattern for site, pattern in found.items()}


def logits_of(run: Run, batch: Batch, edits: Sequence[BoundEdit] = ()) -> Float[Tensor, "row answer token"]:
    """With zeros after the end of a shorter answer."""
    logits = torch.zeros(*batch.answers.shape, run.spec.config.outputs)
    for rows, _, found in outcomes(_backend(run, batch), batch, (), edits, logits=True):
        logits[rows, : found.logits.shape[1]] = found.logits
    return logits


def _backend(run: Run, batch: Batch) -> Backend:
    return backend_for(run, batch, torch.device("cpu"))


def heads_of(run: Run) -> list[Component]:
    return components(run.spec.config, "z")


def right(logits: Tensor, batch: Batch) -> Float[Tensor, " row"]:
    return ACCURACY.function(logits, batch, logits).double()


def attention_along(patterns: Mapping[Site, Pattern], head: Component, route: Route) -> float:
    """The mean over the queries that have a key on the route; NaN if none has."""
    return float((patterns[head.site][:, :, head.head] * route).sum(2)[route.any(2)].mean())


def even_share(route: Route, *, causal: bool) -> float:
    """What the route would get from a head that attends alike to all that it can see."""
    visible = torch.arange(1, route.shape[1] + 1) if causal else route.shape[2]
    return float((route.sum(2) / visible)[route.any(2)].mean())


def costs_of_cuts(run: Run, batch: Batch, cuts: Sequence[Mapping[Component, Route]]) -> pd.DataFrame:
    """The drop in accuracy under each cut: `effect`, `low` and `high`."""
    measured = sweep(_backend(run, batch), batch, [cut(routes) for routes in cuts], [ACCURACY])
    drops = (measured.clean - measured.edited[0]).numpy()
    low, high = PairedProportions.of(drops, example_numbers(batch)).bounds()
    return pd.DataFrame({"effect": drops.mean(1), "low": low, "high": high})


def route_table(run: Run, batch: Batch, routes: Mapping[str, Route]) -> pd.DataFrame:
    """For a decoder: each head's attention along each route, and the cost of cutting it there, and in every head."""
    heads, patterns, rows, cuts = heads_of(run), patterns_of(run, batch), [], []
    before = patterns_of(untrained(run), batch)
    for name, route in routes.items():
        groups: dict[str, Collection[Component]] = {str(head): [head] for head in heads} | {EVERY_HEAD: heads}
        for label, group in groups.items():
            shares = (np.mean([attention_along(seen, head, route) for head in group]) for seen in (patterns, before))
            rows.append((name, label, *shares, even_share(route, causal=True)))
            cuts.append(dict.fromkeys(group, route))
    table = pd.DataFrame(rows, columns=["route", "component", "attention", "untrained", "even share"])
    return table.join(costs_of_cuts(run, batch, cuts))


def route_evidence(
    run: Run, batch: Batch, routes: Mapping[str, Route], claims: Mapping[str, str]
) -> dict[Claim, tuple[float, float]]:
    """For a decoder. `claims` says, of some routes, what it means that a head follows them."""
    heads, patterns, found = heads_of(run), patterns_of(run, batch), {}
    for name in (name for name in claims if name in routes):
        measure = f"The most attention that any head gives the route “{name}”, less an even share"
        claim = Claim(claims[name], measure, FOLLOWS, "Cut that route in every head: the drop in accuracy")
        most = max(attention_along(patterns, head, routes[name]) for head in heads)
        cost = costs_of_cuts(run, batch, [dict.fromkeys(heads, routes[name])]).effect.item()
        found[claim] = most - even_share(routes[name], causal=True), cost
    return found


def routes_section(title: str, run: Run, batch: Batch, routes: Mapping[str, Route], meanings: str) -> Section:
    table, sentences = route_table(run, batch, routes), []
    baseline = float(right(logits_of(run, batch), batch).mean())
    for name, rows in table.groupby("route", sort=False):
        single, joint = rows[rows.component != EVERY_HEAD], rows[rows.component == EVERY_HEAD].iloc[0]
        follows = single[["attention", "untrained"]].ge(single["even share"] + FOLLOWS, axis=0)
        following = single[follows.attention & ~follows.untrained].sort_values("attention", ascending=False)
        named = listed(
            f"{row.component} ({percent(row.attention)} of its attention; untrained, {percent(row.untrained)})"
            for row in following.itertuples()
        )
        sentences.append(
            f"The route “{name}” is followed by {named if len(following) else 'no head'}; cutting it in every head "
            f"lowers accuracy by {with_interval(joint.effect, joint.low, joint.high)}."
        )
    caption = (
        f"{meanings} A head follows a route if its attention there exceeds an even share by {FOLLOWS}, and did not "
        "before training. A cut sets that attention to zero and rescales the rest; its effect is the drop in "
        "accuracy, with a 95% interval."
    )
    single = table[table.component != EVERY_HEAD].drop(columns=["low", "high"])
    views = [
        figures.bars("Attention along each route", single, x="component", y="attention", by="route"),
        figures.bars("Cost of cutting it", table, x="component", y="effect", by="route", y_title="drop in accuracy"),
        Table("Routes", table, caption),
    ]
    finding = f"Seed {run.spec.seed} is right on {percent(baseline)} of {len(batch):,} examples. {' '.join(sentences)}"
    return Section(title, finding, views, summary={"baseline": baseline}, tables={"routes": table})
