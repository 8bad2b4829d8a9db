"""How directions and steering are shown."""

from dataclasses import dataclass

from analyses.views.places import by_place, place_name, share_with_interval
from interp.report import figures
from interp.report.presenter import Presenter, leaders, tied_with
from interp.report.scores import Scores
from interp.report.views import Table, Text, View
from interp.report.words import counted, percent

_UNIT = "A strength of 1 is the mean difference between a pair's two prompts along the direction."


@dataclass(frozen=True, eq=False, kw_only=True)
class SteeringView(Presenter):
    best: int
    """The row whose direction was added."""
    counts: str
    """When a swap counts as having worked."""

    def finding(self, scores: Scores) -> str:
        table, summary = scores.to_frame(), scores.summary
        top, thing = table.iloc[self.best], _thing(scores)
        rivals, strict = tied_with(table, top), ""
        overlap = f" The best places are {leaders(top, rivals, place_name)}." if len(rivals) else ""
        if "first_choice" in top:
            strict = (
                f" The clean answer is the first choice in {percent(top.first_choice)} of the swaps, and in "
                f"{percent(summary['clean_first_choice'])} of the clean runs."
            )
        way = f" The direction points from {summary['direction']}." if summary.get("direction") else ""
        rank = f", the most of {len(table)} places" * (len(table) > 1 and not overlap)
        return (
            f"With the {thing} at {place_name(top)} taken from the clean run, {share_with_interval(top)} of "
            f"{summary['examples']:,} held-out corrupt prompts {'prefer' if strict else 'give'} the clean answer"
            f"{rank}. Unedited, {percent(summary['corrupt_right'])} "
            f"do; with a random {'direction' if summary['rank'] == 1 else 'subspace'}, {percent(top.random)}; and with "
            f"the whole activation, {percent(top.whole)}.{strict}{overlap}{way}"
        )

    def views(self, scores: Scores) -> list[View]:
        table, summary, tables = scores.to_frame(), scores.summary, scores.tables
        metric, where = summary["metric"], place_name(table.iloc[self.best])
        about = (
            f"Found on {counted(summary['training_examples'], 'pair')} and measured on {summary['examples']:,} others, "
            f"with 95% intervals. A swap counts when {self.counts}, as in {percent(summary['clean_right'])} of the "
            "clean runs."
        )
        controls = {"random": "random", "whole": "whole activation"}
        curves = tables["strengths"].rename(columns={"value": f"{metric}, corrupt prompts"})
        split = curves.pairs.nunique() > 1
        caption = f"{_UNIT} The pairs go both ways, so each kind has its own curve." if split else _UNIT
        views = [
            *by_place("Interchange accuracy", table, self.label, _thing(scores), controls, about),
            figures.lines(
                f"Adding the direction at {where}",
                curves,
                x="strength",
                y=f"{metric}, corrupt prompts",
                by="pairs" if split else None,
                caption=caption,
            ),
        ]
        if "cost" in tables:
            caption = (
                f"KL divergence from the unedited model, on {counted(tables['cost'].examples[0], 'other prompt')}."
            )
            views.append(
                figures.lines("What it costs elsewhere", tables["cost"], x="strength", y="kl", caption=caption)
            )
        else:
            views.append(Text("To see what steering costs elsewhere, give unrelated examples as the reference."))
        written = f"Greedy, with the direction added at {where} of the prompt, towards the clean prompt."
        columns = (
            "Effect is the interchange accuracy; random and whole are those of the two controls. With no swap it is "
            f"{percent(summary['corrupt_right'])}. The clean answer is the first choice in "
            f"{percent(summary['clean_first_choice'])} of the clean runs."
        )
        return [
            *views,
            Table("What the model writes", tables["generations"], written),
            Table("Effects", table, columns),
        ]


def _thing(scores: Scores) -> str:
    if scores.summary["method"] != "das":
        return "mean-difference direction"
    return "learnt direction" if scores.summary["rank"] == 1 else f"learnt subspace of rank {scores.summary['rank']}"
