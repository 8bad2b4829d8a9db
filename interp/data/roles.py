"""Our names for the columns of a table of prompts, and which of them a user's name for a column suggests."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

USUAL = ("clean", "answer")
OPTIONAL = ("corrupt", "wrong")
ROLES = USUAL + OPTIONAL
MESSAGES = ("messages", "conversations", "conversation")
"""What chat data sets call the column that takes the place of `clean`."""
OTHER_ANSWERS = "other_right_answers"
"""The column that we add where an answer is a list of several. It has all but the first."""

_SYNONYMS = {
    "wrong": r"incorrect|distract|foil|(?<![a-z])(false|bad|negative|rejected)(?![a-z])",
    "corrupt": r"counterfact|perturb|contrast|(?<![a-z])(patch|patched|noised|noisy|dirty|cf)(?![a-z])",
}
_PROMPTS = ("prefix", "prompt", "question", "input", "source", "src", "query", "context", "sentence", "text")
_ANSWERS = ("answer", "target", "completion", "attribute", "object", "output", "response", "word", "token", "label")
_UNCHANGED = {
    **dict.fromkeys(("clean", "base", "original"), "prompt"),
    **dict.fromkeys(("correct", "gold", "good", "right", "true", "chosen", "expected"), "answer"),
}
"""Words for the clean prompt or the right answer, and which of the two each means when it stands alone."""
_BEHAVIOURS = {"answer_matching_behavior": "answer", "answer_not_matching_behavior": "wrong"}
"""As the data sets for steering name them."""
_EXACT = -1
"""The rank of our own names."""


class _Guess(NamedTuple):
    role: str | None
    rank: int = 0
    """The lower, the surer."""


def column_key(name: object) -> str:
    """Names that differ only in letter case or outer spaces are one."""
    return str(name).strip().lower()


def names_meant(name: str, names: Iterable[str]) -> list[str]:
    """The columns that a name may mean: as spelt, in another letter case, or as the last part of a nested field's."""
    names = list(names)
    if name in names:
        return [name]
    key = column_key(name)
    alike = [other for other in names if column_key(other) == key]
    return alike or [other for other in names if column_key(other).endswith(f".{key}")]


def may_hold(name: str, role: str) -> bool:
    """Whether a column's name hints at this optional role, and at no other."""
    return bool(re.search(_SYNONYMS[role], column_key(name))) and _guess(name).role in (role, None)


def suggested_columns(names: Sequence[str]) -> dict[str, str | None]:
    """A guess from the names alone, which is only ever shown. A corrupt prompt is of the clean one's kind."""
    guesses = sorted(((_guess(name), name) for name in names), key=lambda pair: pair[0].rank)
    clean_rank = next((guess.rank for guess, _ in guesses if guess.role == "clean"), _EXACT)
    ranks_like_clean = (_EXACT, _PROMPTS.index("prompt"), clean_rank)
    columns: dict[str, str | None] = {}
    for guess, name in guesses:
        is_other_kind = guess.role == "corrupt" and clean_rank != _EXACT and guess.rank not in ranks_like_clean
        if guess.role and not is_other_kind:
            columns.setdefault(guess.role, name)
    return columns


def _guess(name: str) -> _Guess:
    if column_key(name) in ROLES:
        return _Guess(column_key(name), _EXACT)
    if column_key(name) in _BEHAVIOURS:
        return _Guess(_BEHAVIOURS[column_key(name)])
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name[:200])]
    if not words or len(words) > 5:
        return _Guess(None)
    is_changed = any(map(_optional_role, words))
    noun = _noun(words)
    if noun in _PROMPTS:
        return _Guess("corrupt" if is_changed else "clean", _PROMPTS.index(noun))
    if noun in _ANSWERS:
        says_which = is_changed or any(_UNCHANGED.get(word) == "answer" for word in words)
        rank = _ANSWERS.index(noun) + (0 if says_which else len(_ANSWERS))  # `correct_token` before `top_answer`
        return _Guess("wrong" if is_changed else "answer", rank)
    return _Guess(None)


def _optional_role(word: str) -> str | None:
    for role in reversed(OPTIONAL):
        if role in word or re.search(_SYNONYMS[role], word):
            return role
    return None


def _noun(words: list[str]) -> str:
    """What a column holds: the last word of its name that does not just say clean or corrupt, right or wrong."""
    nouns = [word for word in words if not _optional_role(word) and word not in _UNCHANGED]
    if nouns:
        return nouns[-1].removesuffix("s")
    if words[-1] in _UNCHANGED:
        return _UNCHANGED[words[-1]]
    return "prompt" if _optional_role(words[-1]) == "corrupt" else "answer"
