"""How the logit lens of a data set is shown."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from analyses.common.lens_views import depth_in_words, lens_map, ranks_sentence
from interp.report import figures, findings
from interp.report.presenter import Presenter
from interp.report.views import Table, View
from interp.report.words import number, percent, with_interval
from interp.results import verdicts
from interp.results.effects import Effects
from interp.results.result import Result

_DEPTH = "after"
_CURVE = "The stream after each layer, put through the final norm afresh and unembedded. The band is a 95% interval."
_LONG_ANSWERS = "An answer of several tokens has the rank of its worst."


@dataclass(frozen=True, eq=False, kw_only=True)
class LensView(Presenter):
    sign: int
    """-1 if a lower metric is better."""
    on_top: Effects | None
    """Whether the answer is the top token, at each depth."""
    ranks_of_first: Sequence[int]
    read: Sequence[str]
    """The tokens of the first example."""
    own_answers: bool
    """Whether any answer is the model's own next token, which is on top at the output by definition."""

    def finding(self, scores: Result) -> str:
        table = scores.to_frame()
        last = table.iloc[-1]
        course = (
            f"{scores.summary['metric']} goes from {number(table.effect.iloc[0], 3)} at the embeddings to "
            f"{with_interval(last.effect, last.low, last.high)} at the output."
        )
        if self.on_top is None:
            return findings.joined(f"In the logit lens, {course}", self._largest_step(scores.effects))
        if findings.is_one_example(scores.effects):
            depth = ranks_sentence(list(table.component), self.ranks_of_first, scores.effects.examples.answer.iloc[0])
            return findings.joined(depth, f"Its {course}", self._largest_step(scores.effects))
        return findings.joined(
            "Where no answer was given, it is the model's own next token." if self.own_answers else "",
            f"In the logit lens, {course}",
            self._largest_step(scores.effects),
            self._share_on_top(self.on_top),
        )

    def _largest_step(self, effects: Effects) -> str:
        layers = np.arange(len(effects.rows) - 1)
        steps = effects.take(layers + 1).less(effects.take(layers)).times(self.sign)
        steps = replace(steps, rows=pd.DataFrame({"component": [f"layer {layer}" for layer in layers]}))
        ranking = verdicts.rank(steps)
        top = steps.table.iloc[ranking.top]
        verb, step = ("raises", "rise") if self.sign > 0 else ("lowers", "fall")
        if top.effect <= 0:
            unimproved = f"No layer {verb} it{'' if findings.is_one_example(steps) else ' on average'}."
            return findings.joined(unimproved, self._setbacks(steps))
        amount = f"Layer {ranking.top} {verb} it by {with_interval(top.effect, top.low, top.high)}."
        return findings.joined(amount, findings.standing(steps, ranking, what=step), self._setbacks(steps))

    def _setbacks(self, steps: Effects) -> str:
        """The layers that are shown to make the metric worse."""
        layers = np.flatnonzero(verdicts.judge(steps).below())
        if not len(layers):
            return ""
        worst = int(layers[steps.mean[layers].argmin()])
        loss = steps.times(-1).table.iloc[worst]
        amount = with_interval(loss.effect, loss.low, loss.high)
        sentence = f"Layer {worst} {'lowers' if self.sign > 0 else 'raises'} it, by {amount}."
        return sentence if len(layers) == 1 else f"{sentence} In all, {len(layers)} layers clearly do so."

    def _share_on_top(self, on_top: Effects) -> str:
        last = on_top.table.iloc[-1]
        share = with_interval(last.effect, last.low, last.high, percent)
        at_output = f"At the output, the answer is on top in {share} of examples."
        shown = int(np.cumprod(verdicts.judge(on_top).above(0.5)[::-1]).sum())
        if shown < 2:
            return "" if self.own_answers else at_output
        start = depth_in_words(on_top.rows.component.iloc[-shown])
        majority = f"The answer is on top in clearly more than half of the examples {start}, and from there on."
        return findings.joined(majority, "" if self.own_answers else at_output)

    def views(self, scores: Result) -> list[View]:
        name = scores.summary["metric"]
        one = findings.is_one_example(scores.effects)
        table = _by_depth(scores.to_frame()).drop(columns="layers_applied").rename(columns={"effect": name})
        views: list[View] = [figures.lines(f"{name} by depth", table, x=_DEPTH, y=name, caption=_CURVE)]
        if "ranks" in scores.tables:
            ranks = scores.tables["ranks"]
            if one:
                table["rank"] = ranks.median_rank.astype(int)
            else:
                table[["share_on_top", "median_rank"]] = ranks[["share_on_top", "median_rank"]]
                y = "share of examples"
                curve = _by_depth(ranks).rename(columns={"share_on_top": y})
                caption = "How often every token of the answer is the top one."
                views.append(figures.lines("The answer on top", curve, x=_DEPTH, y=y, caption=caption))
        if "first-example" in scores.tables:
            title = "Logit lens" if one else "The first example"
            views.insert(0 if one else len(views), lens_map(scores.tables["first-example"], self.read, title))
        views.append(Table("By depth", table, _LONG_ANSWERS if "ranks" in scores.tables else ""))
        if "examples" in scores.tables and not one:
            examples = scores.tables["examples"].rename(columns={"clean": "input"})
            views.append(
                Table("Examples", examples, "The depth from which each answer stays on top, if it ends there.")
            )
        return views

    def head_effects(self, scores: Result) -> None:
        """No head is measured."""


def _by_depth(table: pd.DataFrame) -> pd.DataFrame:
    short = table.assign(component=table.component.str.removesuffix(".resid_post"))
    return short.rename(columns={"component": _DEPTH})
