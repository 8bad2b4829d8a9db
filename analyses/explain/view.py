"""How an explanation is shown: one page, in parts that read from top to bottom."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from analyses.common.lens_views import depth_sentence, lens_map
from analyses.explain import sentences, unit_views
from analyses.explain.graph import PromptGraph
from analyses.explain.question import Question
from analyses.explain.sentences import quoted
from analyses.explain.units import Units
from interp.models.tokens import unpadded
from interp.report.findings import joined
from interp.report.presenter import Presenter
from interp.report.shaded import shaded_text
from interp.report.views import Table, Text, View
from interp.report.words import counted, number, visible
from interp.results.result import Result
from interp.results.rows import by_size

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
    has_other_mixers: bool
    """Whether some layers carry information between positions without attention."""

    def finding(self, scores: Result) -> str:
        wrong = self.question.batch.wrong
        other = None if wrong is None else self.question.batch.codec.decode(unpadded(wrong[0]))
        return joined(sentences.prediction(scores, self.question.answer, other), sentences.overview(scores))

    def views(self, scores: Result) -> list[View]:
        views = self._predictions(scores)
        if "lens" in scores.tables:
            views += self._lens(scores)
        if "tokens" in scores.tables:
            views += self._tokens(scores)
        if self.heads:
            every = f"Of the {self.heads.table.exact.sum():,} that were measured"
            finding = sentences.part(scores, "heads", "replacing it by its mean", every)
            how = f"Each head at each position is replaced by its mean over {scores.summary['head_mean']}."
            writer = sentences.writer(self.heads.table, self.question.answer_labels[0])
            views += [Text(joined(how, finding, writer), HEADINGS["heads"])]
            views += unit_views.of_heads(self.question, self.heads, self.label)
        if self.neurons:
            every = f"Of the {self.neurons.table.exact.sum():,} that were measured"
            finding = sentences.part(scores, "neurons", "zeroing it", every)
            views += [Text(joined("Each neuron at each position is set to zero.", finding), HEADINGS["neurons"])]
            views += unit_views.of_neurons(self.question, self.neurons, self.label)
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
            tokens = self._spaced(answer.token.tolist())
            probabilities = np.exp(answer.logprob)
            options = {"value_title": "probability", "caption": caption}
            views.append(shaded_text("The answer", tokens, probabilities, limits=1, signed=False, **options))
        return views

    def _lens(self, scores: Result) -> list[View]:
        question = self.question
        lens = scores.tables["lens"]
        finding = depth_sentence(lens, question.answer_position, question.answer_labels[0])
        if len(question.answer_labels) > 1:
            finding += " That is the answer's first token; each later position is read for the token due there."
        if len(question.fed) > _LENS_POSITIONS:
            start = min(max(0, question.answer_position - _LENS_POSITIONS // 3), len(question.fed) - _LENS_POSITIONS)
            lens = lens[lens.position.between(start, start + _LENS_POSITIONS - 1)]
            finding += f" The map has {_LENS_POSITIONS} of the {len(question.fed):,} positions."
        return [Text(finding, HEADINGS["lens"]), lens_map(lens, question.fed)]

    def _tokens(self, scores: Result) -> list[View]:
        table = scores.tables["tokens"]
        by = scores.summary["by"]
        finding = sentences.part(scores, "tokens", "hiding it", f"Of {counted(len(table), by)}")
        if self.has_other_mixers:
            finding += f" Only attention is cut, so this model's other layers can still carry what a {by} says."
        readers = "later" if self.question.batch.source is None and self.question.first_position else "other"
        caption = (
            f"Each {by} is hidden in turn, so that no {readers} token may attend to it, and each effect is measured. "
            "Blue is needed by the answer, and red works against it. Faint tokens are never hidden."
        )
        if self.question.first_position:
            caption += " Position 0 is among them, since attention rests there."
        shown = table.filter(["text", "effect", "position", "role"])
        if by == "token":
            shown = shown.assign(text=[[text] for text in table.text])
        listing = Table(f"Effect of hiding each {by}", by_size(shown))
        return [Text(finding, HEADINGS["tokens"]), self._shaded_prompt(scores, caption), listing]

    def _shaded_prompt(self, scores: Result, caption: str) -> View:
        """By what the whole answer needs, and then by what each of its words does."""
        table = scores.tables["tokens"]
        effects = {"the whole answer": table.effect.to_numpy()}
        words: list[tuple[str, np.ndarray]] = []
        if "tokens-by-answer-token" in scores.tables:
            by_token = scores.tables["tokens-by-answer-token"].pivot(index="index", columns="position", values="effect")
            drops = by_token[table.position].to_numpy()
            words = [(text, drops[indices].sum(0)) for text, indices in self._words()]
        rows = [*effects.items(), *words] if len(words) > 1 else list(effects.items())
        values = np.full((len(rows), len(self.question.inputs)), np.nan)
        for place, piece in enumerate(table.itertuples()):
            values[:, piece.position : piece.stop] = [[own[place]] for _, own in rows]
        sizes = np.nanmax(np.abs(values), axis=1)
        notes = None
        if len(rows) > 1:
            caption += " Select a word of the answer to see what it needs. All words share one scale."
            sizes[1:] = sizes[1:].max()
            notes = [
                _needs("The whole answer", table, rows[0][1]),
                *(_needs(quoted(w), table, own) for w, own in words),
            ]
        return shaded_text(
            "The prompt, shaded by what the answer needs",
            self._spaced(self.question.inputs),
            values,
            value_title=self.label,
            caption=caption,
            labels=[label for label, _ in rows],
            limits=np.maximum(sizes, sentences.NEGLIGIBLE),
            notes=notes,
        )

    def _words(self) -> list[tuple[str, list[int]]]:
        """The answer's words, each with its tokens' indices. Text without spaces between words goes by token."""
        batch = self.question.batch
        labels = self.question.answer_labels
        groups: list[list[int]] = []
        for index, label in enumerate(labels):
            before = labels[index - 1]
            joins_letters = _is_letter(label[:1]) and _is_letter(before[-1:]) and "\u2009" not in before
            is_part_of_character = "\u2009" in label and "\u20091/" not in label
            if groups and self.question.has_text and (is_part_of_character or joins_letters):
                groups[-1].append(index)
            else:
                groups.append([index])
        texts = [
            batch.codec.decode(batch.answers[0, group].tolist()) if len(group) > 1 else labels[group[0]]
            for group in groups
        ]
        return [(visible(text.strip(" ") or text), group) for text, group in zip(texts, groups, strict=True)]

    def _spaced(self, tokens: Sequence[str]) -> list[str]:
        return unit_views.spaced(self.question, tokens)


def _is_letter(character: str) -> bool:
    """Of a script that puts spaces between its words, or a digit."""
    return character.isalnum() and character < "\u0e00"


def _needs(subject: str, table: pd.DataFrame, effects: np.ndarray) -> str:
    top = int(effects.argmax())
    if effects[top] <= sentences.NEGLIGIBLE:
        return f"{subject} loses no more than {sentences.NEGLIGIBLE} to any one piece."
    return f"{subject} loses most without {quoted(table.text.iloc[top])} ({number(effects[top], 3)})."
