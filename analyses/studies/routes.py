"""A route is the attention that some step of an algorithm would need: measure who has it, then cut it.

Attention alone is no evidence that a head uses what it looks at, so a study names a head by both numbers.
"""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.data import Batch, Feed
from interp.engine import forward
from interp.intervals import accuracy_drop_interval
from interp.metrics import ACCURACY
from interp.report import figures
from interp.report.views import Section, Table
from interp.report.words import listed, percent
from interp.sites import Component, Site, components
from tasks.runs import Run, executor_for

Route = Bool[Tensor, "row query key"]
Pattern = Float[Tensor, "row query head key"]
Rewiring = Callable[[Site, Pattern], Pattern]
"""Given a layer's heads, as their `z` site, and their patterns: the patterns to go on with."""

FOLLOWS = 0.2
"""A head follows a route if it gives it this much more than an even share of its attention."""
EVERY_HEAD = "all heads"


@torch.no_grad()
def rewired(run: Run, batch: Batch, change: Rewiring | None = None) -> tuple[Tensor, dict[Site, Pattern]]:
    """Logits at the scored positions, and every layer's patterns, with `change` made as the forward pass goes."""
    weights, seen = executor_for(run, batch, torch.device("cpu")).weights, {}
    assert weights is not None

    def visit(site: Site, pattern: Tensor) -> Tensor:
        seen[site.at("z")] = pattern if change is None else change(site.at("z"), pattern)
        return seen[site.at("z")]

    feed, watched = Feed.of(batch, weights.config), {head.site.at("pattern") for head in heads_of(run)}
    return forward.unembed(weights, forward.hidden(weights, feed, visit, watched), feed), seen


def heads_of(run: Run) -> list[Component]:
    return components(run.spec.config, "z")


def right(logits: Tensor, batch: Batch) -> Float[Tensor, " row"]:
    return ACCURACY.function(logits, batch, logits).double()


def cut(routes: Mapping[Component, Route]) -> Rewiring:
    """Each head loses its route, and its other keys share the attention as before. With none left, it reads nothing."""

    def change(site: Site, pattern: Pattern) -> Pattern:
        pattern = pattern.clone()
        for head, route in routes.items():
            if head.site == site:
                rest = pattern[:, :, head.head].double().masked_fill(route, 0)
                pattern[:, :, head.head] = rest / rest.sum(2, keepdim=True).clamp(min=1e-300)
        return pattern

    return change


def attention_along(patterns: Mapping[Site, Pattern], head: Component, route: Route) -> float:
    """The mean over the queries that have a key on the route; NaN if none has."""
    return float((patterns[head.site][:, :, head.head] * route).sum(2)[route.any(2)].mean())


def even_share(route: Route, *, causal: bool) -> float:
    """What the route would get from a head that attends alike to all that it can see."""
    visible = torch.arange(1, route.shape[1] + 1) if causal else route.shape[2]
    return float((route.sum(2) / visible)[route.any(2)].mean())


def costs_of_cuts(run: Run, batch: Batch, cuts: Sequence[Mapping[Component, Route]]) -> pd.DataFrame:
    """The drop in accuracy under each cut: `effect`, `low` and `high`."""
    clean = right(rewired(run, batch)[0], batch)
    drops = np.array([(clean - right(rewired(run, batch, cut(routes))[0], batch)).numpy() for routes in cuts])
    low, high = accuracy_drop_interval(drops)
    return pd.DataFrame({"effect": drops.mean(1), "low": low, "high": high})


def route_table(run: Run, batch: Batch, routes: Mapping[str, Route]) -> pd.DataFrame:
    """For a decoder: each head's attention along each route, and the cost of cutting it there, and in every head."""
    heads, patterns, rows, cuts = heads_of(run), rewired(run, batch)[1], [], []
    for name, route in routes.items():
        groups: dict[str, Collection[Component]] = {str(head): [head] for head in heads} | {EVERY_HEAD: heads}
        for label, group in groups.items():
            attention = np.mean([attention_along(patterns, head, route) for head in group])
            rows.append((name, label, attention, even_share(route, causal=True)))
            cuts.append(dict.fromkeys(group, route))
    table = pd.DataFrame(rows, columns=["route", "component", "attention", "even share"])
    return table.join(costs_of_cuts(run, batch, cuts))


def routes_section(title: str, run: Run, batch: Batch, routes: Mapping[str, Route], meanings: str) -> Section:
    table, sentences = route_table(run, batch, routes), []
    baseline = float(right(rewired(run, batch)[0], batch).mean())
    for name, rows in table.groupby("route", sort=False):
        single, joint = rows[rows.component != EVERY_HEAD], rows[rows.component == EVERY_HEAD].iloc[0]
        following = single[single.attention >= single["even share"] + FOLLOWS].sort_values("attention", ascending=False)
        named = listed(f"{row.component} ({percent(row.attention)} of its attention)" for row in following.itertuples())
        sentences.append(
            f"The route “{name}” is followed by {named if len(following) else 'no head'}; cutting it in every head "
            f"leaves accuracy at {percent(max(baseline - joint.effect, 0))}."
        )
    caption = (
        f"{meanings} A head follows a route if its attention there exceeds an even share by {FOLLOWS}. A cut sets that "
        "attention to zero and rescales the rest; its effect is the drop in accuracy, with a 95% interval."
    )
    single = table[table.component != EVERY_HEAD].drop(columns=["low", "high"])
    views = [
        figures.bars("Attention along each route", single, x="component", y="attention", by="route"),
        figures.bars("Cost of cutting it", table, x="component", y="effect", by="route", y_title="drop in accuracy"),
        Table("Routes", table, caption),
    ]
    finding = f"Seed {run.spec.seed} is right on {percent(baseline)} of {len(batch):,} examples. {' '.join(sentences)}"
    return Section(title, finding, views, summary={"baseline": baseline}, tables={"routes": table})
