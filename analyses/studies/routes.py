"""A route is the attention that some step of an algorithm would need: measure who has it, then cut it.

Attention alone is no evidence that a head uses what it looks at, so a study names a head by both numbers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from analyses.studies.claims import Claim, Support
from analyses.studies.common import untrained
from analyses.studies.phrases import cost, would_settle
from analyses.studies.samples import from_totals
from interp.backends.backend import Backend
from interp.data.batch import Batch
from interp.data.repeats import example_numbers
from interp.edits.edit import BoundEdit
from interp.edits.operations import Operation, Tokens, without_keys
from interp.measure.answer_logits import answer_logits
from interp.measure.metrics import ACCURACY
from interp.measure.recording import recorded
from interp.measure.sweep import sweep
from interp.models.sites import Component, Site, components
from interp.report import figures
from interp.report.section import Section
from interp.report.views import Table
from interp.report.words import listed, percent
from interp.results import verdicts
from interp.results.effects import Effects
from tasks.training.runs import Run, backend_for

Route = Bool[Tensor, "row query key"]
Pattern = Float[Tensor, "row query head key"]

FOLLOWS = 0.2
"""A head follows a route if it gives it this much more than an even share of its attention."""
EVERY_HEAD = "all heads"
YES = "yes"
NO = "no"
UNCLEAR = "unclear"
UNTRAINED_TOO = "before training too"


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
    return answer_logits(_backend(run, batch), batch, edits)


def _backend(run: Run, batch: Batch) -> Backend:
    return backend_for(run, batch, torch.device("cpu"))


def heads_of(run: Run) -> list[Component]:
    return components(run.spec.config, "z")


def right(logits: Tensor, batch: Batch) -> Float[Tensor, " row"]:
    return ACCURACY.function(logits, batch, logits).double()


def attention_along(patterns: Mapping[Site, Pattern], heads: Sequence[Component], route: Route) -> Effects:
    """For each head, the mean over the queries that have a key on the route; NaN if none has."""
    totals = torch.stack([(patterns[head.site][:, :, head.head] * route).sum((1, 2)) for head in heads])
    return from_totals(totals, route.any(2).sum(1), heads)


def even_share(route: Route, *, causal: bool) -> Effects:
    """What the route would get from a head that attends alike to all that it can see."""
    visible = torch.arange(1, route.shape[1] + 1) if causal else route.shape[2]
    return from_totals((route.sum(2) / visible).sum(1), route.any(2).sum(1))


def drops_under_cuts(run: Run, batch: Batch, cuts: Mapping[str, Mapping[Component, Route]]) -> Effects:
    """The drop in accuracy under each cut."""
    measured = sweep(_backend(run, batch), batch, [cut(routes) for routes in cuts.values()], [ACCURACY])
    drops = measured.clean - measured.edited[0]
    return Effects.of(drops, list(cuts), numbers=example_numbers(batch), of_accuracy=True)


def follows(excess: Effects, before: Effects, looked_at: int) -> np.ndarray:
    """Whether each head follows a route, from its attention less an even share, after training and before."""
    trained = verdicts.judge(excess, looked_at)
    control = verdicts.judge(before, looked_at)
    rules = {
        NO: trained.below(FOLLOWS),
        YES: trained.above(FOLLOWS) & control.below(FOLLOWS),
        UNTRAINED_TOO: trained.above(FOLLOWS) & control.above(FOLLOWS),
    }
    return np.select(list(rules.values()), list(rules), UNCLEAR)


def route_evidence(run: Run, batch: Batch, routes: Mapping[str, Route], claims: Mapping[str, str]) -> Support:
    """For a decoder. `claims` says, of some routes, what it means that a head follows them."""
    heads = heads_of(run)
    patterns = patterns_of(run, batch)
    found: Support = {}
    for name in (name for name in claims if name in routes):
        measure = f"The most attention that any head gives the route “{name}”, less an even share"
        claim = Claim(claims[name], measure, FOLLOWS, "Cut that route in every head: the drop in accuracy")
        excess = attention_along(patterns, heads, routes[name]).less(even_share(routes[name], causal=True))
        found[claim] = excess, drops_under_cuts(run, batch, {EVERY_HEAD: dict.fromkeys(heads, routes[name])})
    return found


@dataclass(frozen=True, eq=False)
class _Followers:
    """A decoder's heads on one route."""

    name: str
    attention: Effects
    untrained: Effects
    even: Effects
    drops: Effects
    """With the route cut in each head, and last in all of them."""
    routes: int
    """How many routes are looked at."""

    @property
    def looked_at(self) -> int:
        return self.routes * len(self.attention.rows)

    def table(self) -> pd.DataFrame:
        judged = follows(self.attention.less(self.even), self.untrained.less(self.even), self.looked_at)
        columns = {
            "route": self.name,
            "component": self.drops.rows.component,
            "attention": [*self.attention.mean, self.attention.mean.mean()],
            "untrained": [*self.untrained.mean, self.untrained.mean.mean()],
            "even share": self.even.mean.item(),
        }
        return pd.DataFrame(columns).join(self.drops.table[["effect", "low", "high"]]).assign(follows=[*judged, ""])

    def sentence(self) -> str:
        rows = self.table()
        following = rows[rows.follows == YES].sort_values("attention", ascending=False)
        who = listed(f"{row.component} ({percent(row.attention)} of its attention)" for row in following.itertuples())
        clauses = []
        if len(following):
            clauses.append(f"is followed by {who}")
        if already := rows.component[rows.follows == UNTRAINED_TOO].tolist():
            clauses.append(f"was followed by {listed(already)} even before training")
        if unclear := rows.component[rows.follows == UNCLEAR].tolist():
            excess = self.attention.less(self.even)
            needed = verdicts.examples_needed(excess, lambda shown: shown.apart_from(FOLLOWS), self.looked_at)
            clauses.append(f"may or may not be followed by {listed(unclear)}{would_settle(needed)}")
        followed = listed(clauses) if clauses else "is followed by no head"
        joint = cost(self.drops.take([-1]), "accuracy", self.routes)
        return f"The route “{self.name}” {followed}; cutting it in every head {joint}."


def _followers(run: Run, batch: Batch, routes: Mapping[str, Route]) -> list[_Followers]:
    heads = heads_of(run)
    patterns = patterns_of(run, batch)
    before = patterns_of(untrained(run), batch)
    found = []
    for name, route in routes.items():
        cuts = {str(head): {head: route} for head in heads} | {EVERY_HEAD: dict.fromkeys(heads, route)}
        followers = _Followers(
            name,
            attention=attention_along(patterns, heads, route),
            untrained=attention_along(before, heads, route),
            even=even_share(route, causal=True),
            drops=drops_under_cuts(run, batch, cuts),
            routes=len(routes),
        )
        found.append(followers)
    return found


def routes_section(run: Run, batch: Batch, routes: Mapping[str, Route], meanings: str) -> Section:
    found = _followers(run, batch, routes)
    table = pd.concat([each.table() for each in found], ignore_index=True)
    baseline = float(right(logits_of(run, batch), batch).mean())
    caption = (
        f"{meanings} A head follows a route if its attention there is shown to exceed an even share by {FOLLOWS}, and "
        "not to have done so before training. A cut sets that attention to zero and rescales the rest; its effect is "
        "the drop in accuracy, with a 95% interval."
    )
    single = table[table.component != EVERY_HEAD].drop(columns=["low", "high"])
    views = [
        figures.bars("Attention along each route", single, x="component", y="attention", by="route"),
        figures.bars("Cost of cutting it", table, x="component", y="effect", by="route", y_title="drop in accuracy"),
        Table("Routes", table, caption),
    ]
    sentences = " ".join(each.sentence() for each in found)
    finding = f"Seed {run.spec.seed} is right on {percent(baseline)} of {len(batch):,} examples. {sentences}"
    return Section("Where the heads look", finding, views, summary={"baseline": baseline}, tables={"routes": table})
