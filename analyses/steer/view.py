"""How directions and steering are shown."""

from dataclasses import dataclass

import pandas as pd

from analyses.common.place_views import by_place, place_name, share_with_interval, would_settle
from interp.report import figures
from interp.report.findings import named
from interp.report.presenter import Presenter
from interp.report.views import Table, Text, View
from interp.report.words import counted, percent
from interp.results import verdicts
from interp.results.effects import Effects
from interp.results.result import Result

_UNIT = "A strength of 1 is the mean difference between a pair's two prompts along the direction."


@dataclass(frozen=True, eq=False, kw_only=True)
class SteeringView(Presenter):
    best: int
    """The row whose direction did best on the pairs that it was found on, and was added."""
    lead_over_random: Effects
    counts: str
    """When a swap counts as having worked."""

    def finding(self, scores: Result) -> str:
        table = scores.to_frame()
        summary = scores.summary
        top = table.iloc[self.best]
        verb = "prefer" if "first_choice" in top else "give"
        control = "direction" if summary["rank"] == 1 else "subspace"
        swapped = _what_is_swapped(scores)
        sentences = [
            f"With the {swapped} at {place_name(top)} taken from the clean run, {share_with_interval(top)} of "
            f"{counted(summary['examples'], 'held-out corrupt prompt')} {verb} the clean answer.",
            f"Unedited, {percent(summary['corrupt_right'])} do; with a random {control}, {percent(top.random)}; and "
            f"with the whole activation, {percent(top.whole)}.",
        ]
        if not verdicts.judge(self.lead_over_random).above()[0]:
            needed = verdicts.examples_needed(self.lead_over_random, verdicts.Shown.above)
            sentences.append(f"It is not shown to beat the random one{would_settle(needed, 'held-out pairs')}.")
        elif len(table) > 1:
            sentences.append(among_places(scores.effects, table, self.best, "pairs"))
        if "first_choice" in top:
            sentences.append(f"The clean answer is the first choice in {percent(top.first_choice)} of the swaps.")
        if summary.get("direction"):
            sentences.append(f"The direction points from {summary['direction']}.")
        return " ".join(sentences)

    def views(self, scores: Result) -> list[View]:
        table = scores.to_frame()
        summary = scores.summary
        about = (
            f"Found on {counted(summary['training_examples'], 'pair')} and measured on {summary['examples']:,} others, "
            f"with 95% intervals. A swap counts when {self.counts}, as in {percent(summary['clean_right'])} of the "
            "clean runs."
        )
        controls = {"random": "random", "whole": "whole activation"}
        columns = (
            "Effect is the interchange accuracy; random and whole are those of the two controls. With no swap it is "
            f"{percent(summary['corrupt_right'])}. The clean answer is the first choice in "
            f"{percent(summary['clean_first_choice'])} of the clean runs."
        )
        views = by_place("Interchange accuracy", table, self.label, _what_is_swapped(scores), controls, about)
        if "strengths" in scores.tables:
            views += _when_added(scores)
        return [*views, Table("Effects", table, columns)]


def among_places(effects: Effects, table: pd.DataFrame, best: int, examples: str) -> str:
    """Whether the held-out examples bear out the choice of a place. A higher effect is better."""
    others = table.assign(effect=effects.mean).drop(index=best).sort_values("effect", ascending=False, kind="stable")
    leads = effects.take(others.index).less(effects.take([best]))
    shown = verdicts.judge(leads)
    chosen = f"Other {examples} chose this place of {len(table)}"
    if shown.below().all():
        return f"{chosen}, and it is clearly the best here too."
    if shown.above().any():
        return f"{chosen}, but here it does worse than {named(others[shown.above()], place_name, 2)}."
    needed = verdicts.examples_needed(leads.take([0]), looked_at=len(others))
    rivals = named(others[~shown.below()], place_name, 2)
    return f"{chosen}. Its lead over {rivals} is unclear{would_settle(needed, f'held-out {examples}')}."


def cost_views(scores: Result) -> list[View]:
    if "cost" not in scores.tables:
        return [Text("To see what steering costs elsewhere, give unrelated examples as the reference.")]
    cost = scores.tables["cost"]
    caption = f"KL divergence from the unedited model, on {counted(cost.examples[0], 'other prompt')}."
    return [figures.lines("What it costs elsewhere", cost, x="strength", y="kl", caption=caption)]


def _when_added(scores: Result) -> list[View]:
    tables = scores.tables
    where = scores.summary["best"]
    value = f"{scores.summary['metric']}, corrupt prompts"
    curves = tables["strengths"].rename(columns={"value": value})
    both_ways = curves.pairs.nunique() > 1
    caption = f"{_UNIT} The pairs go both ways, so each kind has its own curve." if both_ways else _UNIT
    title = f"Adding the direction at {where}"
    views: list[View] = [
        figures.lines(title, curves, x="strength", y=value, by="pairs" if both_ways else None, caption=caption)
    ]
    views += cost_views(scores)
    written = f"Greedy, with the direction added at {where} of the prompt, towards the clean prompt."
    return [*views, Table("What the model writes", tables["generations"], written)]


def _what_is_swapped(scores: Result) -> str:
    if scores.summary["method"] != "das":
        return "mean-difference direction"
    return "learnt direction" if scores.summary["rank"] == 1 else f"learnt subspace of rank {scores.summary['rank']}"
