"""Which of a table's columns hold the prompts and answers."""

import difflib
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from interp.errors import UNDER_COMMAND, InputError, shown

REQUIRED, OPTIONAL = ("clean", "answer"), ("corrupt", "wrong")
ROLES = REQUIRED + OPTIONAL
TITLE_LINES = 50
"""How far down a header is looked for."""

ColumnNames = Mapping[str, str | None] | str | Sequence[str] | None
"""Our names to the user's, as a mapping or as `clean=prompt,answer=attribute`."""

_SYNONYMS = {
    "wrong": r"incorrect|distract|foil|(?<![a-z])(false|bad|negative|rejected)(?![a-z])",
    "corrupt": r"counterfact|perturb|contrast|(?<![a-z])(patch|patched|noised|noisy|dirty|cf)(?![a-z])",
}
_PROMPTS = ("prefix", "prompt", "question", "input", "source", "src", "query", "context", "sentence", "text")
_ANSWERS = ("answer", "target", "completion", "attribute", "object", "output", "response", "word", "token", "label")
_RIGHT = {"clean": "prompt", "base": "prompt", "original": "prompt", "correct": "answer", "gold": "answer"}
_RIGHT |= dict.fromkeys(("good", "right", "true", "chosen", "expected"), "answer")
_INDEX = re.compile(r"|unnamed: \d+(\.\d+)?|__index_level_\d+__")
"""What pandas leaves of an index that has no name."""
_LISTED = 30
_EXAMPLE = {"clean": "prompt", "answer": "target"}


@dataclass(frozen=True, slots=True)
class Header:
    places: tuple[int | None, ...]
    """Where `clean`, `answer`, `corrupt` and `wrong` stand."""
    others: tuple[tuple[str, int], ...]
    notes: tuple[str, ...]


Record = tuple[str, Header, Sequence[Any]]
"""Where a row stands in its source, what its cells mean, and the cells."""


@dataclass(frozen=True)
class Naming:
    """The user's names for our columns. None leaves one out."""

    given: Mapping[str, str | None] = field(default_factory=dict)
    strict: bool = True
    """If not, a table that lacks one of these names may have ours in its place."""

    @classmethod
    def of(cls, columns: ColumnNames, *, strict: bool = True) -> "Naming":
        if isinstance(columns, list | tuple) and all(isinstance(part, str) for part in columns):
            columns = ",".join(columns)
        if isinstance(columns, str) and "=" in columns:
            pairs = [part.partition("=")[::2] for part in re.split(r",(?=[^,=]*=)", columns)]
        elif isinstance(columns, Mapping | None):
            pairs = list((columns or {}).items())
        else:
            raise InputError(f"write the columns as in {_written(_EXAMPLE)}, not as {shown(columns)}")
        given: dict[str, str | None] = {}
        for ours, theirs in pairs:
            if (role := _key(ours)) not in ROLES:
                turned = {_key(right): str(left) for left, right in pairs}
                like = _written(turned if {*turned} <= {*ROLES} else _EXAMPLE)
                raise InputError(f"{shown(ours)} is not one of {', '.join(ROLES)}; ours come first, as in {like}")
            if role in given:
                raise InputError(f"two columns are given for `{role}`")
            given[role] = None if theirs is None else str(theirs).strip() or None
            if role in REQUIRED and given[role] is None:
                raise InputError(f"`{role}` cannot be left out; name its column, as in {_written(_EXAMPLE)}")
        return cls(given, strict)

    def spellings(self, role: str) -> set[str]:
        """What its column may be called, in lower case."""
        name = self.given.get(role, role)
        return set() if name is None else {_key(name)} if self.strict else {_key(name), role}

    def likeness(self, cells: Sequence[object]) -> tuple[int, int]:
        """How much a line looks like the header: how many columns it names, and how many it suggests."""
        names = [str(cell).strip(' "')[:200] for cell in cells[:2000]]
        keys = {*map(_key, names)}
        return sum(bool(self.spellings(role) & keys) for role in ROLES), len(_suggested(names[:100]))

    def has_required(self, cells: Sequence[object]) -> bool:
        keys = {*map(_key, cells)}
        return all(self.spellings(role) & keys for role in REQUIRED)

    def header(self, source: str, cells: Sequence[object]) -> Header:
        names = [str(cell).strip() for cell in cells]
        keys = [name.lower() for name in names]
        given = {role: name for role, name in self.given.items() if self.strict or not name or _key(name) in keys}
        taken = {_key(name) for name in given.values() if name}
        wanted = {role: role for role in ROLES if role not in taken} | given
        places: dict[str, int] = {}
        for role in ROLES:
            name = wanted.get(role)
            found = [place for place, key in enumerate(keys) if name and key == _key(name)]
            found = [place for place in found if role in given and names[place] == name] or found
            if len(found) > 1:
                raise InputError(f"{source} has two `{name}` columns")
            if found:
                places[role] = found[0]
            elif role in REQUIRED or given.get(role):
                raise _no_column(source, name or role, names, given)
        spare = [name for place, name in enumerate(names) if place not in places.values() and _key(name) not in ROLES]
        notes = [
            note for role in OPTIONAL if role not in places | given for note in _passed_over(source, role, spare, given)
        ]
        return Header(tuple(map(places.get, ROLES)), _others(names, places), tuple(notes))


def named_records(source: str, values: Iterable[tuple[str, object]], naming: Naming, kind: str) -> Iterator[Record]:
    """From mappings, whose keys may differ from one to the next."""
    headers: dict[tuple[object, ...], Header] = {}
    for where, value in values:
        if not isinstance(value, dict | Mapping):
            raise InputError(f"{source}, {where}: expected {kind} with clean and answer, not {shown(value)}")
        if (keys := tuple(value)) not in headers:
            headers[keys] = naming.header(f"{source}, {where},", keys)
        yield where, headers[keys], list(value.values())


def _key(name: object) -> str:
    return str(name).strip().lower()


def _written(columns: Mapping[str, str | None]) -> str:
    """As the caller would give them."""
    if UNDER_COMMAND.get():
        return "--columns " + shlex.quote(",".join(f"{role}={name or ''}" for role, name in columns.items()))
    return f"columns={dict(columns)!r}"


def _others(names: list[str], places: Mapping[str, int]) -> tuple[tuple[str, int], ...]:
    """A column that was mapped keeps its own name too. One that bears our name but not our meaning gets another."""
    seen, others = Counter[str](), []
    for place, name in enumerate(names):
        if _INDEX.fullmatch(_key(name)) or (_key(name) in ROLES and place in places.values()):
            continue
        name = f"{name}_column" if _key(name) in ROLES else name
        others.append((f"{name}.{seen[name]}" if seen[name] else name, place))
        seen[name] += 1
    return tuple(others)


def _passed_over(source: str, role: str, spare: list[str], given: Mapping[str, str | None]) -> list[str]:
    """Of the columns that may have been meant as an absent optional one. A near miss is an error."""
    keys = {_key(name): name for name in spare}
    if alike := difflib.get_close_matches(role, keys, 1, 0.75) or [key for key in keys if role in key]:
        use, leave = (_written({**given, role: name}) for name in (keys[alike[0]], None))
        raise InputError(
            f"{source} has a column {keys[alike[0]]!r} but none named `{role}`; give {use} to read it, "
            f"or {leave} to go without"
        )
    return [
        f"The column {name!r} is not read. If it holds the {role} {'answers' if role == 'wrong' else 'prompts'}, "
        f"name it `{role}`, or give {_written({**given, role: name})}."
        for key, name in keys.items()
        if re.search(_SYNONYMS[role], key) and _meaning(name)[0] in (role, None)
    ]


def _no_column(source: str, name: str, names: list[str], given: Mapping[str, str | None]) -> InputError:
    names = [each for each in names if not _INDEX.fullmatch(_key(each))]
    listed = ", ".join(repr(each[:60]) for each in names[:_LISTED]) + ", ..." * (len(names) > _LISTED)
    keys, guess = {_key(each): each for each in names[:2000]}, _suggested(names[:2000])
    for role, theirs in given.items():
        if theirs is None or (close := difflib.get_close_matches(_key(theirs), keys, 1, 0.75)):
            guess[role] = theirs and keys[close[0]]
    guess = {role: guess.get(role, "COLUMN") for role in ROLES if role in guess or role in REQUIRED}
    return InputError(
        f"{source} has no `{name}` column; it has {listed or 'none'}. Say which hold the prompt (clean) and the "
        f"answer, with corrupt and wrong optional; perhaps {_written(guess)}"
    )


def _suggested(names: Sequence[str]) -> dict[str, str | None]:
    """A guess from the names alone, which is only ever shown. A corrupt prompt is of the clean one's kind."""
    meanings = sorted(((*_meaning(name), name) for name in names), key=lambda meaning: meaning[1])
    guess: dict[str, str | None] = {}
    clean_rank = next((rank for role, rank, _ in meanings if role == "clean"), -1)
    for role, rank, name in meanings:
        if role and (role != "corrupt" or rank in (-1, 1, clean_rank) or clean_rank == -1):
            guess.setdefault(role, name)
    return guess


def _meaning(name: str) -> tuple[str | None, int]:
    """Which of our columns a name suggests, and how surely: the lower the surer."""
    if _key(name) in ROLES:
        return _key(name), -1
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name[:200])]
    marks = {word: role for word in words for role in OPTIONAL if role in word or re.search(_SYNONYMS[role], word)}
    rest = [word.removesuffix("s") for word in words if word not in marks and word not in _RIGHT]
    if not words or len(words) > 5:
        return None, 0
    kind = rest[-1] if rest else _RIGHT.get(words[-1]) or ("prompt" if marks[words[-1]] == "corrupt" else "answer")
    if kind in _PROMPTS:
        return "corrupt" if marks else "clean", _PROMPTS.index(kind)
    return ("wrong" if marks else "answer", _ANSWERS.index(kind)) if kind in _ANSWERS else (None, 0)
