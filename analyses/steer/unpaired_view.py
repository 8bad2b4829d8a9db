"""How a direction that was found without corrupt prompts is shown."""

from dataclasses import dataclass

import pandas as pd

from analyses.common.place_views import by_place, place_name, would_settle
from analyses.steer.view import among_places, cost_views
from interp.report import figures
from interp.report.findings import joined
from interp.report.presenter import Presenter
from interp.report.views import Table, View
from interp.report.words import counted, listed, number, with_interval
from interp.results import verdicts
from interp.results.effects import Effects
from interp.results.result import Result

_SCORED = {"answer": "its answer", "text": "its text", "reply": "the model's unedited reply"}


@dataclass(frozen=True, eq=False, kw_only=True)
class AdditionView(Presenter):
    best: int
    """The row whose direction did best on the examples that it was found on."""
    sign: int
    """-1 if the direction works by lowering the metric."""
    random: Effects
    """Of the best row's control."""

    def finding(self, scores: Result) -> str:
        table = scores.to_frame()
        summary = scores.summary
        top = table.iloc[self.best]
        return joined(
            f"The direction at {place_name(top)} points from {summary['direction']}.",
            f"On {counted(summary['examples'], 'held-out example')}, {_swing(scores, top)}; with a random direction "
            f"of the same length, the change is {number(top.random, 3)}.",
            self._against_chance(scores.effects, table),
            self._of_classes(scores),
        )

    def _against_chance(self, effects: Effects, table: pd.DataFrame) -> str:
        """A random direction is as likely as its negative, so the lead must hold over both."""
        found = effects.take([self.best]).times(self.sign)
        if verdicts.judge(found).below()[0]:
            return "That is clearly the opposite of what the direction should do."
        leads = sorted((found.less(self.random.times(way)) for way in (1, -1)), key=lambda lead: lead.mean[0])
        for lead in leads:
            if not verdicts.judge(lead).above()[0]:
                needed = verdicts.examples_needed(lead, verdicts.Shown.above)
                return f"It is not shown to beat the random one{would_settle(needed, 'held-out examples')}."
        others = among_places(effects.times(self.sign), table, self.best, "examples") if len(table) > 1 else ""
        return joined("It clearly beats the random one.", others)

    def _of_classes(self, scores: Result) -> str:
        if "classes" not in scores.tables:
            return ""
        column = scores.summary.get("label", "right answer")
        rows = scores.tables["classes"].iterrows()
        each = [f"{number(row.effect, 3)} for \u201c{row['class']}\u201d" for _, row in rows]
        return f"By {column}, the change is {listed(each)}."

    def views(self, scores: Result) -> list[View]:
        table = scores.to_frame()
        summary = scores.summary
        about = (
            f"Found on {counted(summary['training_examples'], 'example')} and measured on {summary['examples']:,} "
            f"others, with 95% intervals. The swing is {_meaning(scores)}."
        )
        if summary["left_out_to_balance"]:
            about += f" To have as many of each class, {summary['left_out_to_balance']:,} more are left out."
        views = by_place("Steering", table, self.label, "mean-difference direction", {"random": "random"}, about)
        if "classes" in scores.tables:
            views.append(Table(f"The swing at {summary['best']}, by class", scores.tables["classes"]))
        if "strengths" in scores.tables:
            views += _at_each_strength(scores)
        columns = "Random is the swing of a random direction of the same length."
        return [*views, Table("Effects", table, columns)]


def _swing(scores: Result, row: pd.Series) -> str:
    metric = scores.summary["metric"]
    amount = with_interval(row.effect, row.low, row.high)
    if scored := _SCORED.get(scores.summary.get("scored", "")):
        return f"steering each towards its own class, and not away, changes the {metric} of {scored} by {amount}"
    return f"adding it, and not subtracting it, changes {metric} by {amount}"


def _meaning(scores: Result) -> str:
    metric = scores.summary["metric"]
    if scored := _SCORED.get(scores.summary.get("scored", "")):
        return f"an example's {metric} of {scored} when steered towards its own class, less that when steered away"
    return f"{metric} with the direction added, less that with it subtracted"


def _at_each_strength(scores: Result) -> list[View]:
    summary = scores.summary
    value = f"change in {summary['metric']}"
    curves = scores.tables["strengths"].rename(columns={"change": value})
    curves["series"] = curves.direction + (", " + curves["class"] if "class" in curves else "")
    unit = "A strength of 1 is the difference of the two means."
    title = f"Adding the direction at {summary['best']}"
    where = "while the model writes" if summary["added_at"] == "generated" else "where it was found"
    written = f"Greedy, on held-out prompts, with the direction added {where}."
    return [
        figures.lines(title, curves, x="strength", y=value, by="series", caption=unit),
        *cost_views(scores),
        Table("What the model writes", scores.tables["generations"], written),
    ]
