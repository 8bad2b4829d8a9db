"""Generated texts side by side, unedited and edited, with what changed marked."""

import re
from difflib import SequenceMatcher

import numpy as np
import pandas as pd
from jaxtyping import Bool

from interp.report.findings import agreeing, row_name
from interp.report.markup import Marked
from interp.report.views import Table, Text, View
from interp.report.words import counted
from interp.results.effects import Effects
from interp.results.result import Result

TEXTS = "texts"
"""The name of the table that has every text: for each row of the effects in turn, each example's."""
_EDITS_SHOWN = 6
_EXAMPLES_SHOWN = 40
_PROMPT_LENGTH = 240
_WORD = re.compile(r"\s*(?:[^\W\u2e80-\ud7ff]+|\S)|\s+")
"""With the space before it. In Chinese, Japanese and Korean, each character stands alone."""


def changed_sentence(result: Result, row: int | None = None) -> str:
    """For a finding, on one row of the effects or on all. Nothing, unless texts were generated."""
    if TEXTS not in result.tables:
        return ""
    changed = _changed(result.tables[TEXTS], result.effects)
    if row is not None or len(changed) == 1:
        own = changed[row or 0]
        return f"The edit changes {own.sum():,} of {counted(len(own), 'text')}."
    changing = np.flatnonzero(changed.any(1)).tolist()
    if not changing:
        return "No edit changes any text."
    return f"Of the {len(changed):,} edits, {len(changing):,} {agreeing(changing, 'changes', 'change')} some text."


def views(texts: pd.DataFrame, effects: Effects) -> list[View]:
    """For the edits with the largest effects or, among equals, those that change the most texts."""
    changed = _changed(texts, effects).sum(1)
    changing = [row for row in np.lexsort((-changed, -np.abs(effects.mean))) if changed[row]]
    if not changing:
        return [_side_by_side(texts, effects, 0)]
    tables: list[View] = [_side_by_side(texts, effects, row) for row in changing[:_EDITS_SHOWN]]
    if len(tables) == len(changed):
        return tables
    note = f"Only edits that change some text follow, the largest effects first. The table \u201c{TEXTS}\u201d has all."
    return [Text(note), *tables]


def _changed(texts: pd.DataFrame, effects: Effects) -> Bool[np.ndarray, "row example"]:
    return (texts.unedited_text != texts.edited_text).to_numpy().reshape(len(effects.rows), -1)


def _side_by_side(every: pd.DataFrame, effects: Effects, row: int) -> Table:
    """The texts whose value changes most come first, and the unchanged ones last."""
    count = len(effects.numbers)
    texts = every.iloc[row * count : (row + 1) * count]
    texts = texts.assign(size=(texts.unedited - texts.edited).abs(), changed=texts.unedited_text != texts.edited_text)
    shown = texts.sort_values(["size", "changed"], ascending=False).head(_EXAMPLES_SHOWN)
    examples = shown.example.to_numpy()
    before, after = zip(*map(differences, shown.unedited_text, shown.edited_text), strict=True)
    frame = pd.DataFrame(
        {
            "row": effects.row_numbers[examples],
            "prompt": [_prompt(str(prompt)) for prompt in effects.examples.clean.iloc[examples]],
            "unedited text": before,
            "edited text": after,
            "unedited": shown.unedited.to_numpy(),
            "edited": shown.edited.to_numpy(),
        }
    )
    caption = (
        f"The edit changes {int(texts.changed.sum()):,} of {counted(len(texts), 'text')}, and the metric for "
        f"{int((texts['size'] > 0).sum()):,}. Words that only one side has are marked."
    )
    if len(shown) < len(texts):
        caption += f" These are the {len(shown)} whose metric changes most; the table \u201c{TEXTS}\u201d has all."
    return Table(f"Texts under the edit \u201c{row_name(effects.rows.iloc[row])}\u201d", frame, caption)


def differences(before: str, after: str) -> tuple[Marked, Marked]:
    """Each text, with the words that the other lacks marked."""
    old, new = _WORD.findall(before), _WORD.findall(after)
    removed = []
    added = []
    for change, old_start, old_stop, new_start, new_stop in SequenceMatcher(None, old, new, False).get_opcodes():
        removed += _parts(old[old_start:old_stop], change != "equal")
        added += _parts(new[new_start:new_stop], change != "equal")
    return Marked(removed, "removed"), Marked(added, "added")


def _parts(words: list[str], is_marked: bool) -> list[tuple[str, bool]]:
    """The space before a change is marked only if it is all that changed."""
    text = "".join(words)
    body = text.lstrip(" ") or text
    return [(text.removesuffix(body), False), (body, is_marked)]


def _prompt(prompt: str) -> Marked:
    """Of a long one, mainly its end, which is what the model answers."""
    if len(prompt) > _PROMPT_LENGTH:
        prompt = f"{prompt[:60]} \u2026 {prompt[60 - _PROMPT_LENGTH :]}"
    return Marked([(prompt, False)], "added")
