"""The figure and the table of what the answer needs of the prompt."""

import numpy as np
import pandas as pd

from analyses.explain.question import Question
from analyses.explain.sentences import NEGLIGIBLE, named
from interp.report.findings import joined
from interp.report.shaded import shaded_text
from interp.report.views import Table, View
from interp.report.words import number, quoted, visible
from interp.results.result import Result
from interp.results.rows import by_size


def of_tokens(question: Question, scores: Result, label: str) -> list[View]:
    table = scores.tables["tokens"]
    by = scores.summary["by"]
    shown = table.filter(["text", "effect", "position", "role"])
    if by == "token":
        shown = shown.assign(text=[[text] for text in table.text])
    return [_shaded_prompt(question, scores, label), Table(f"Effect of hiding each {by}", by_size(shown))]


def _caption(question: Question, table: pd.DataFrame, by: str) -> str:
    readers = "later" if question.is_causal and question.batch.source is None else "other"
    caption = (
        f"Each {by} is hidden in turn, so that no {readers} token may attend to it, and each effect is measured. "
        "Blue is needed by the answer, and red works against it."
    )
    reasons = []
    if question.first_position:
        reasons.append("Attention rests on position 0.")
    if table.stop.max() == len(question.inputs) - 1 and not question.is_chat:
        reasons.append("The last token is the one that predicts the answer.")
    has_faint = (table.stop - table.position).sum() < len(question.inputs)
    return joined(caption, "Faint tokens are never hidden.", *reasons) if has_faint else caption


def _shaded_prompt(question: Question, scores: Result, label: str) -> View:
    """By what the whole answer needs, and then by what each of its words does."""
    table = scores.tables["tokens"]
    caption = _caption(question, table, scores.summary["by"])
    whole = table.effect.to_numpy()
    words = _effects_on_words(question, scores)
    effects = np.array([whole, *(own for _, own in words)])
    values = np.full((len(effects), len(question.inputs)), np.nan)
    for place, piece in enumerate(table.itertuples()):
        values[:, piece.position : piece.stop] = effects[:, [place]]
    sizes = np.abs(effects).max(1)
    notes = None
    if words:
        caption += " Select a word of the answer to see what it needs. All words share one scale."
        sizes[1:] = sizes[1:].max()
        notes = [_needs("The whole answer", table, whole), *(_needs(quoted(word), table, own) for word, own in words)]
    return shaded_text(
        "The prompt, shaded by what the answer needs",
        question.spaced(question.inputs),
        values,
        value_title=label,
        caption=caption,
        labels=["the whole answer", *(word for word, _ in words)],
        limits=np.maximum(sizes, NEGLIGIBLE),
        notes=notes,
    )


def _effects_on_words(question: Question, scores: Result) -> list[tuple[str, np.ndarray]]:
    """Each word of an answer of several, with what it loses to each piece of the prompt."""
    words = _words(question)
    if len(words) < 2 or "tokens-by-answer-token" not in scores.tables:
        return []
    by_token = scores.tables["tokens-by-answer-token"].pivot(index="index", columns="position", values="effect")
    drops = by_token[scores.tables["tokens"].position].to_numpy()
    return [(text, drops[indices].sum(0)) for text, indices in words]


def _words(question: Question) -> list[tuple[str, list[int]]]:
    """The answer's words, each with its tokens' indices. Text without spaces between words goes by token."""
    batch = question.batch
    labels = question.answer_labels
    groups: list[list[int]] = []
    for index, label in enumerate(labels):
        before = labels[index - 1]
        joins_letters = _is_letter(label[:1]) and _is_letter(before[-1:]) and "\u2009" not in before
        is_part_of_character = "\u2009" in label and "\u20091/" not in label
        if groups and question.has_text and (is_part_of_character or joins_letters):
            groups[-1].append(index)
        else:
            groups.append([index])
    texts = [
        batch.codec.decode(batch.answers[0, group].tolist()) if len(group) > 1 else labels[group[0]] for group in groups
    ]
    return [(visible(text.strip(" ") or text), group) for text, group in zip(texts, groups, strict=True)]


def _is_letter(character: str) -> bool:
    """Of a script that puts spaces between its words, or a digit."""
    return character.isalnum() and character < "\u0e00"


def _needs(subject: str, table: pd.DataFrame, effects: np.ndarray) -> str:
    top = int(effects.argmax())
    if effects[top] <= NEGLIGIBLE:
        return f"{subject} loses no more than {NEGLIGIBLE} to any one piece."
    return f"{subject} loses most without {named(table.iloc[top])} ({number(effects[top], 3)})."
