"""How an explanation is shown: one page, in parts that read from top to bottom."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from analyses.common.lens_views import depth_sentence, lens_map, ranks_sentence
from analyses.explain import sentences, token_views, unit_views
from analyses.explain.graph import PromptGraph
from analyses.explain.question import Question
from analyses.explain.units import Units
from interp.report.findings import joined
from interp.report.presenter import Presenter
from interp.report.shaded import shaded_text
from interp.report.views import Table, Text, View
from interp.report.words import counted, number, quoted
from interp.results.result import Result

HEADINGS = {
    "predictions": "What the model predicts",
    "lens": "Where the answer appears",
    "tokens": "What it needs of the prompt",
    "heads": "Which heads compute it",
    "neurons": "Which neurons compute it",
    "graph": "How they connect",
}
_LENS_POSITIONS = 48


@dataclass(frozen=True, eq=False, kw_only=True)
class ExplainView(Presenter):
    question: Question
    heads: Units | None
    neurons: Units | None
    graph: PromptGraph | None
    pooled_ranks: list[int] | None
    """The answer's rank at each depth of a classifier, whose output is no one position's."""
    has_other_mixers: bool
    """Whether some layers carry information between positions without attention."""

    def finding(self, scores: Result) -> str:
        prediction = sentences.prediction(scores, self.question.answer)
        comparison = sentences.comparison(scores, self.question)
        return joined(prediction, comparison, sentences.overview(scores), sentences.untested(self.question))

    def views(self, scores: Result) -> list[View]:
        views = self._predictions(scores)
        if "lens" in scores.tables:
            views += self._lens(scores)
        if "tokens" in scores.tables:
            views += self._tokens(scores)
        if self.heads:
            views += self._heads(scores, self.heads)
        if self.neurons:
            views += self._neurons(scores, self.neurons)
        if self.graph:
            views += [Text(self.graph.finding, HEADINGS["graph"]), *self.graph.views]
        return views

    def head_effects(self, scores: Result) -> pd.DataFrame | None:
        """A selected head's own rows of text say what it does at each position."""
        return None

    def _predictions(self, scores: Result) -> list[View]:
        likeliest = scores.tables["predictions"]
        answer = scores.tables["answer"]
        top = likeliest.iloc[0]
        where = "The likeliest token" if len(answer) == 1 else "The likeliest first token"
        finding = f"{where} is {quoted(top.token)}, with probability {number(top.probability, 3)}."
        table = likeliest.assign(token=[[token] for token in likeliest.token])
        views = [Text(finding, HEADINGS["predictions"]), Table("The likeliest tokens", table)]
        if len(answer) > 1:
            caption = "Each token is shaded by its probability, given those before it."
            tokens = self.question.spaced(answer.token.tolist())
            probabilities = np.exp(answer.logprob)
            shaded = shaded_text(
                "The answer", tokens, probabilities, limits=1, signed=False, value_title="probability", caption=caption
            )
            views.append(shaded)
        return views

    def _lens(self, scores: Result) -> list[View]:
        question = self.question
        lens = scores.tables["lens"]
        answer = question.answer_labels[0]
        if self.pooled_ranks is None:
            finding = depth_sentence(lens, question.answer_position, answer)
        else:
            finding = ranks_sentence(list(lens.component.unique()), self.pooled_ranks, answer)
            finding += " That is with the positions pooled, as for the model's output; the map has each by itself."
        if len(question.answer_labels) > 1:
            finding += " That is the answer's first token; each later position is read for the token due there."
        if len(question.fed) > _LENS_POSITIONS:
            start = min(max(0, question.answer_position - _LENS_POSITIONS // 3), len(question.fed) - _LENS_POSITIONS)
            lens = lens[lens.position.between(start, start + _LENS_POSITIONS - 1)]
            finding += f" The map has {_LENS_POSITIONS} of the {len(question.fed):,} positions."
        return [Text(finding, HEADINGS["lens"]), lens_map(lens, question.fed)]

    def _tokens(self, scores: Result) -> list[View]:
        by = scores.summary["by"]
        among = f"Of the {counted(len(scores.tables['tokens']), by)} hidden in turn"
        finding = joined(sentences.part(scores, "tokens", "hiding it", among), sentences.untested(self.question))
        if self.has_other_mixers:
            finding += f" Only attention is cut, so this model's other layers can still carry what a {by} says."
        return [Text(finding, HEADINGS["tokens"]), *token_views.of_tokens(self.question, scores, self.label)]

    def _heads(self, scores: Result, heads: Units) -> list[View]:
        finding = joined(
            f"A head is replaced, at one position, by its mean over {scores.summary['head_mean']}.",
            sentences.own_positions(self.question),
            sentences.part(scores, "heads", "replacing it", _among(heads)),
            sentences.writer(heads.table, self.question.answer_labels[0]),
        )
        return [Text(finding, HEADINGS["heads"]), *unit_views.of_heads(self.question, heads, self.label)]

    def _neurons(self, scores: Result, neurons: Units) -> list[View]:
        finding = joined(
            "A neuron is set to zero at one position.",
            sentences.own_positions(self.question),
            sentences.part(scores, "neurons", "zeroing it", _among(neurons)),
        )
        return [Text(finding, HEADINGS["neurons"]), *unit_views.of_neurons(self.question, neurons, self.label)]


def _among(units: Units) -> str:
    return f"Of the {units.table.exact.sum():,} measured"
