"""How a result is put into words and figures. Each technique has a subclass in `analyses/views/`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

import pandas as pd

from interp.report import left_out
from interp.report.findings import joined, row_name, standing
from interp.report.maps import component_maps, position_maps
from interp.report.views import Panel, Table, View
from interp.report.words import with_interval
from interp.results import verdicts
from interp.results.rows import by_size, measured_rows

if TYPE_CHECKING:
    from interp.report.scores import Scores


@dataclass(frozen=True, eq=False, kw_only=True)
class Presenter:
    """Its fields hold what was seen of the model. They are gathered with the result, since the model may change."""

    label: str
    """What an effect is, such as "drop in logit_diff"."""
    tokens: pd.DataFrame | None = None
    """The first example as the model reads it."""
    panels: Sequence[Panel] = ()
    """Attention, to show beside a selected head."""
    head_label: str | None = None
    """What the effects quoted beside a selected head are, if not the same."""
    extremes_title: str = "Examples that {} matters most and least for"

    def finding(self, scores: "Scores") -> str:
        if scores._effects is None:  # a folder of tables alone, with nothing to test a ranking on
            top = by_size(measured_rows(scores.to_frame())).iloc[0]
            return f"For {row_name(top)}, the {self.label} is {with_interval(top.effect, top.low, top.high)}."
        effects = scores.effects
        ranking = verdicts.rank(effects, None)
        top = effects.table.iloc[ranking.top]
        if not effects.measured.any():
            return f"No row was measured in both results, so each {self.label} is only an estimate."
        amount = f"the {self.label} is {with_interval(top.effect, top.low, top.high)}"
        return joined(f"For {row_name(top)}, {amount}.", standing(effects, ranking, None))

    def views(self, scores: "Scores") -> list[View]:
        table = scores.to_frame()
        maps = (position_maps if "position" in table else component_maps)(scores.title, table, self.label)
        return [*maps, Table("Effects", by_size(table), "Low and high bound each effect's 95% interval.")]

    def profiled(self, scores: "Scores") -> pd.DataFrame | None:
        """The effects to quote beside a selected head."""
        return scores.to_frame()


@dataclass(frozen=True, eq=False, kw_only=True)
class Drawn(Presenter):
    """What another presenter made, as it is saved."""

    sentence: str
    made: Sequence[View]
    heads: pd.DataFrame | None

    @classmethod
    def of(cls, presenter: Presenter, scores: "Scores", sentence: str, made: Sequence[View]) -> "Drawn":
        shared = {field.name: getattr(presenter, field.name) for field in fields(Presenter)}
        heads = left_out.attempt("the selected head's effects", lambda: presenter.profiled(scores), lambda _: None)
        return cls(sentence=sentence, made=made, heads=heads, **shared)

    def finding(self, scores: "Scores") -> str:
        return self.sentence

    def views(self, scores: "Scores") -> list[View]:
        return list(self.made)

    def profiled(self, scores: "Scores") -> pd.DataFrame | None:
        return self.heads
