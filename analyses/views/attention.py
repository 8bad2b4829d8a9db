"""How attention patterns and head scores are shown."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd

from analyses.attention_panels import Patterns
from analyses.head_scores import MEANINGS
from interp.report.maps import component_maps
from interp.report.panels import alignment_figure
from interp.report.presenter import Presenter
from interp.report.scores import Scores
from interp.report.views import Attention, Figure, Panel, Table, View
from interp.report.words import counted, listed, number

_FEW = 3
"""With no more heads than this, the table says all that maps of their scores would."""


@dataclass(frozen=True, eq=False, kw_only=True)
class AttentionView(Presenter):
    wide: pd.DataFrame
    """A row for each head and a column for each score."""
    generated: pd.DataFrame | None
    alignments: Sequence[Panel]
    patterns: Patterns

    def finding(self, scores: Scores) -> str:
        return _finding(self.wide, scores.summary["score"], scores.summary.get("generated"))

    def views(self, scores: Scores) -> list[View]:
        views: list[View] = [] if self.generated is None else [Table("Generated", self.generated)]
        views += [*map(_alignment, self.alignments), _patterns(self.patterns, self.wide[scores.summary["score"]])]
        for name, rows in scores.tables["head-scores"].groupby("score", sort=False):
            maps = component_maps(str(name), rows, "nats" if name == "entropy" else "attention", signed=False)
            views += [replace(each, drawn=len(self.wide) > _FEW) for each in maps]
        meanings = "; ".join(f"{name}: {MEANINGS.get(name, 'attention to this class of tokens')}" for name in self.wide)
        ranked = self.wide.sort_values(scores.summary["score"], ascending=False).reset_index()
        return [*views, Table("Head scores", ranked, meanings + ".")]


def _alignment(panel: Panel) -> Figure:
    return alignment_figure(f"Alignment, by {panel.heads[0]}", panel.pattern[0], panel.keys, panel.queries)


def _patterns(patterns: Patterns, scores: pd.Series) -> Attention:
    notes = []
    if patterns.examples_drawn < patterns.examples:
        notes.append(f"The first {counted(patterns.examples_drawn, 'example')} of {patterns.examples:,}.")
    if left_out := patterns.heads - patterns.heads_drawn:
        notes.append(
            f"To keep the page small, {left_out} of {patterns.heads} heads are left out: those with the lowest scores. "
            "Name heads to see others."
        )
    if any(panel.cross for panel in patterns.panels):
        notes.append("In cross-attention, a query is labelled with the token that it predicts.")
    return Attention("Patterns", patterns.panels, " ".join(notes), str(scores.idxmax()))


def _finding(wide: pd.DataFrame, score: str, generated: list[str] | None) -> str:
    leaders = listed(f"{head} ({number(value, 2)})" for head, value in wide[score].dropna().nlargest(5).items())
    others = [
        f"{name} {wide[name].idxmax()} ({number(wide[name].max(), 2)})"
        for name in wide
        if name not in (score, "entropy") and wide[name].notna().any() and len(wide) > 1
    ]
    opening = f"The model answers \u201c{generated[0]}\u201d. " if generated and len(generated) == 1 else ""
    rest = f" The other scores peak at: {', '.join(others)}." if others else ""
    return f"{opening}The highest {score} scores are those of {leaders}.{rest}"
