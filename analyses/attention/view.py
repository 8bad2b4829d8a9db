"""How attention patterns and head scores are shown."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd

from analyses.attention.head_scores import MEANINGS
from analyses.attention.panels import Patterns
from interp.report import findings
from interp.report.maps import alignment_figure, component_maps
from interp.report.presenter import Presenter
from interp.report.views import Attention, Figure, Panel, Table, View
from interp.report.words import counted, listed, with_interval
from interp.results import verdicts
from interp.results.effects import Effects
from interp.results.result import Result
from interp.results.rows import by_size

_HIGH = 0.3
"""A finding names the heads with a score above this."""
_FEW = 3
"""With no more heads than this, the table says all that maps of their scores would."""


@dataclass(frozen=True, eq=False, kw_only=True)
class AttentionView(Presenter):
    wide: pd.DataFrame
    """A row for each head and a column for each score."""
    every: Effects
    """A row for each head and score."""
    telling: Sequence[str]
    """The scores that these inputs can show."""
    generated: pd.DataFrame | None
    alignments: Sequence[Panel]
    patterns: Patterns

    def finding(self, scores: Result) -> str:
        score = scores.summary["score"]
        generated = scores.summary.get("generated", ())
        sentences = [f"The model answers \u201c{generated[0]}\u201d."] if len(generated) == 1 else []
        ranking = verdicts.rank(scores.effects)
        top = scores.to_frame().iloc[ranking.top]
        sentences.append(f"The {score} score of {top.component} is {with_interval(top.effect, top.low, top.high)}.")
        sentences.append(findings.lead(scores.effects, ranking, what="score"))
        if len(self.wide) > 1:
            others = [name for name in self.telling if name != score]
            if score != "entropy":
                sentences.append(self._attending(score, top.component))
            sentences += [self._attending(name, None) for name in others]
        return findings.joined(*sentences)

    def _attending(self, score: str, said: str | None) -> str:
        """The heads with a high score, unless that is only the one that has been `said`."""
        own = self.every.take(self.every.rows.score == score)
        if findings.is_one_example(own):
            high = own.mean > _HIGH
            over = "over"
        else:
            high = verdicts.judge(own, len(self.every.rows)).above(_HIGH)
            over = "clearly over"
        names = list(own.rows.component[high])
        if not names or names == [said]:
            return ""
        heads = findings.named(by_size(own.table[high]), findings.row_name, 5)
        return f"The {score} score is {over} {_HIGH} for {heads}."

    def views(self, scores: Result) -> list[View]:
        views: list[View] = []
        if self.generated is not None:
            views.append(Table("Generated", self.generated))
        views.extend(map(_alignment, self.alignments))
        views.append(_patterns(self.patterns, self.wide[scores.summary["score"]]))
        for name, rows in scores.tables["head-scores"].groupby("score", sort=False):
            maps = component_maps(
                str(name), rows, "entropy, in nats" if name == "entropy" else f"{name} score", signed=False
            )
            views += [replace(each, on_page=len(self.wide) > _FEW) for each in maps]
        meanings = "; ".join(f"{name}: {_meaning(name, scores)}" for name in self.wide)
        ranked = self.wide.sort_values(scores.summary["score"], ascending=False).reset_index()
        return [*views, Table("Head scores", ranked, meanings + ".")]


def _meaning(score: str, scores: Result) -> str:
    if score not in scores.summary.get("keys", ()):
        return MEANINGS.get(score, "attention to this class of tokens")
    queries = scores.summary["queries"]
    return f"attention to these tokens, from {f'the positions {listed(queries)}' if queries else 'every token'}"


def _alignment(panel: Panel) -> Figure:
    return alignment_figure(f"Alignment, by {panel.heads[0]}", panel.pattern[0], panel.keys, panel.queries)


def _patterns(patterns: Patterns, scores: pd.Series) -> Attention:
    notes = []
    if patterns.examples_drawn < patterns.examples:
        notes.append(f"The first {counted(patterns.examples_drawn, 'example')} of {patterns.examples:,}.")
    left_out = patterns.heads - patterns.heads_drawn
    if left_out:
        notes.append(
            f"To keep the page small, {left_out} of {patterns.heads} heads are left out: those with the lowest scores. "
            "Name heads to see others."
        )
    if any(panel.cross for panel in patterns.panels):
        notes.append("In cross-attention, a query is labelled with the token that it predicts.")
    return Attention("Patterns", patterns.panels, " ".join(notes), str(scores.idxmax()))
