"""Which of a table's columns hold the prompts and answers."""

import difflib
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from interp.data.messages import is_conversation
from interp.data.roles import MESSAGES, OPTIONAL, ROLES, USUAL, column_key, may_hold, suggested_columns
from interp.errors import UNDER_COMMAND, InputError, shown

TITLE_LINES = 50
"""How far down a header is looked for."""

ColumnNames = Mapping[str, str | None] | str | Sequence[str] | None
"""Our names to the user's, as a mapping or as `clean=prompt,answer=attribute`."""

_INDEX = re.compile(r"|unnamed: \d+(\.\d+)?|__index_level_\d+__")
"""What pandas leaves of an index that has no name."""
_LISTED = 30
_EXAMPLE = {"clean": "prompt", "answer": "target"}


@dataclass(frozen=True, slots=True)
class Header:
    places: tuple[int | None, ...]
    """Where `clean`, `answer`, `corrupt` and `wrong` stand."""
    others: tuple[tuple[str, int], ...]
    """The name and place of each other column."""
    notes: tuple[str, ...]
    """Warnings about the table."""
    conversations: bool = False
    """Whether every prompt must be a list of turns."""


Record = tuple[str, Header, Sequence[Any]]
"""Where a row stands in its source, what its cells mean, and the cells."""


@dataclass(frozen=True)
class Naming:
    """The user's names for our columns. None leaves one out."""

    given: Mapping[str, str | None] = field(default_factory=dict)
    strict: bool = True
    """If not, a table that lacks one of these names may have ours in its place."""
    conversations: bool = False
    """Whether the prompts' column was given as `messages`."""

    @classmethod
    def of(cls, columns: ColumnNames, *, strict: bool = True) -> "Naming":
        pairs = _pairs(columns)
        given: dict[str, str | None] = {}
        for ours, theirs in pairs:
            role = "clean" if column_key(ours) in MESSAGES else column_key(ours)
            if role not in ROLES:
                raise _not_a_role(ours, pairs)
            if role in given:
                raise InputError(f"two columns are given for `{role}`")
            name = "" if theirs is None else str(theirs).strip()
            if role == "clean" and not name:
                raise InputError(f"`{role}` cannot be left out; name its column, as in {written(_EXAMPLE)}")
            given[role] = name or None
        return cls(given, strict, any(column_key(ours) in MESSAGES for ours, _ in pairs))

    def spellings(self, role: str) -> set[str]:
        """What its column may be called, in lower case."""
        name = self.given.get(role, role)
        if name is None:
            return set()
        ours = {role, *MESSAGES} if role == "clean" else {role}
        return {column_key(name)} if self.strict and role in self.given else {column_key(name), *ours}

    def likeness(self, cells: Sequence[object]) -> tuple[int, int]:
        """How much a line looks like the header: how many columns it names, and how many it suggests."""
        names = [str(cell).strip(' "')[:200] for cell in cells[:2000]]
        keys = {*map(column_key, names)}
        named = [role for role in ROLES if self.spellings(role) & keys]
        return len(named), len(suggested_columns(names[:100]))

    def has_required(self, cells: Sequence[object]) -> bool:
        keys = {*map(column_key, cells)}
        return all(self.spellings(role) & keys for role in USUAL) or bool(self.spellings("clean") & keys & {*MESSAGES})

    def header(self, source: str, cells: Sequence[object]) -> Header:
        names = [str(cell).strip() for cell in cells]
        given = self._given_for(names)
        of_turns = {} if "clean" in given else _columns_of_turns(names)
        conversations = bool(of_turns) or (self.conversations and "clean" in given)
        places = _places(source, names, of_turns | dict(given), conversations)
        spare = [
            name for place, name in enumerate(names) if place not in places.values() and column_key(name) not in ROLES
        ]
        notes = []
        for role in OPTIONAL:
            if role not in places and role not in given:
                notes += _passed_over(source, role, spare, given)
        if "answer" not in places and "answer" not in given:
            _check_misspelt_answer(source, spare, given)
        if "clean" not in given and not conversations and "messages" in map(column_key, spare):
            remedy = written({**given, "messages": "messages"})
            notes.append(f"The prompts are read from `clean`. To read the column `messages` instead, give {remedy}.")
        return Header(tuple(map(places.get, ROLES)), _others(names, places), tuple(notes), conversations)

    def _given_for(self, names: list[str]) -> Mapping[str, str | None]:
        """The user's names that apply to a table with these columns."""
        if self.strict:
            return self.given
        keys = {name.lower() for name in names}
        return {role: name for role, name in self.given.items() if not name or column_key(name) in keys}


def named_records(source: str, values: Iterable[tuple[str, object]], naming: Naming, kind: str) -> Iterator[Record]:
    """From mappings, whose keys may differ from one to the next."""
    headers: dict[tuple[object, ...], Header] = {}
    for where, value in values:
        if is_conversation(value):
            value = {"messages": value}
        if not isinstance(value, dict | Mapping):
            raise InputError(f"{source}, {where}: expected {kind} with clean and answer, not {shown(value)}")
        keys = tuple(value)
        if keys not in headers:
            headers[keys] = naming.header(f"{source}, {where},", keys)
        yield where, headers[keys], list(value.values())


def _pairs(columns: ColumnNames) -> list[tuple[str, str | None]]:
    """Our name and the user's, as they were written."""
    if columns is None:
        return []
    if isinstance(columns, Mapping):
        return list(columns.items())
    if isinstance(columns, list | tuple) and all(isinstance(part, str) for part in columns):
        columns = ",".join(columns)
    if not isinstance(columns, str) or "=" not in columns:
        raise InputError(f"write the columns as in {written(_EXAMPLE)}, not as {shown(columns)}")
    parts = re.split(r",(?=[^,=]*=)", columns)  # a column's own name may hold a comma
    return [(ours, theirs) for ours, _, theirs in (part.partition("=") for part in parts)]


def _not_a_role(name: str, pairs: list[tuple[str, str | None]]) -> InputError:
    reversed_pairs = {column_key(right): str(left) for left, right in pairs}
    example = reversed_pairs if set(reversed_pairs) <= set(ROLES) else _EXAMPLE
    return InputError(f"{shown(name)} is not one of {', '.join(ROLES)}; ours come first, as in {written(example)}")


def _columns_of_turns(names: list[str]) -> dict[str, str | None]:
    """In a table with no `clean`, the column of conversations and that of their corrupt twins."""
    keys = {*map(column_key, names)}
    name = next((name for name in MESSAGES if name in keys), None)
    if name is None or "clean" in keys:
        return {}
    has_twin = f"corrupt_{name}" in keys and "corrupt" not in keys
    return {"clean": name, "corrupt": f"corrupt_{name}"} if has_twin else {"clean": name}


def _places(source: str, names: list[str], given: Mapping[str, str | None], conversations: bool) -> dict[str, int]:
    """Of the roles that this table has a column for. A wrong answer needs a right one."""
    taken = {column_key(name) for name in given.values() if name}
    wanted = {**{role: role for role in ROLES if role not in taken}, **given}
    places = {}
    for role in ROLES:
        name = wanted.get(role)
        found = [place for place, other in enumerate(names) if name and other.lower() == column_key(name)]
        if role in given:  # letter case may tell two columns apart
            found = [place for place in found if names[place] == name] or found
        if len(found) > 1:
            raise InputError(f"{source} has two `{name}` columns")
        if found:
            places[role] = found[0]
        elif role == "clean" or given.get(role):
            raise _no_column(source, name or role, names, given)
    if "wrong" in places and "answer" not in places and not conversations:
        raise _no_column(source, "answer", names, given)
    return places


def written(columns: Mapping[str, str | None]) -> str:
    """As the caller would give them."""
    if UNDER_COMMAND.get():
        return "--columns " + shlex.quote(",".join(f"{role}={name or ''}" for role, name in columns.items()))
    return f"columns={dict(columns)!r}"


def _others(names: list[str], places: Mapping[str, int]) -> tuple[tuple[str, int], ...]:
    """A column that was mapped keeps its own name too. One that bears our name but not our meaning gets another."""
    seen = Counter[str]()
    others = []
    for place, name in enumerate(names):
        bears_our_name = column_key(name) in ROLES
        if _INDEX.fullmatch(column_key(name)) or (bears_our_name and place in places.values()):
            continue
        if bears_our_name:
            name = f"{name}_column"
        numbered = f"{name}.{seen[name]}" if seen[name] else name
        others.append((numbered, place))
        seen[name] += 1
    return tuple(others)


def _passed_over(source: str, role: str, spare: list[str], given: Mapping[str, str | None]) -> list[str]:
    """Of the columns that may have been meant as an absent optional one. A near miss is an error."""
    by_key = {column_key(name): name for name in spare}
    near_misses = _closest(role, by_key) or [key for key in by_key if role in key]
    if near_misses:
        name = by_key[near_misses[0]]
        raise InputError(
            f"{source} has a column {name!r} but none named `{role}`; give {written({**given, role: name})} to read "
            f"it, or {written({**given, role: None})} to go without"
        )
    contents = "answers" if role == "wrong" else "prompts"
    return [
        f"The column {name!r} is not read. If it holds the {role} {contents}, name it `{role}`, or give "
        f"{written({**given, role: name})}."
        for name in by_key.values()
        if may_hold(name, role)
    ]


def _check_misspelt_answer(source: str, spare: list[str], given: Mapping[str, str | None]) -> None:
    by_key = {column_key(name): name for name in spare}
    for key in _closest("answer", by_key):
        raise InputError(
            f"{source} has a column {by_key[key]!r} but none named `answer`; give "
            f"{written({**given, 'answer': by_key[key]})} to read it, or {written({**given, 'answer': None})} to go "
            "without"
        )


def _no_column(source: str, name: str, names: list[str], given: Mapping[str, str | None]) -> InputError:
    names = [each for each in names if not _INDEX.fullmatch(column_key(each))]
    listed = ", ".join(repr(each[:60]) for each in names[:_LISTED])
    if len(names) > _LISTED:
        listed += ", ..."
    return InputError(
        f"{source} has no `{name}` column; it has {listed or 'none'}. Say which hold the prompt (clean) and the "
        f"answer, with corrupt and wrong optional; perhaps {written(_corrected(given, names[:2000]))}"
    )


def _corrected(given: Mapping[str, str | None], names: list[str]) -> dict[str, str | None]:
    """What the user gave, with misspellings mended, and a guess for the rest."""
    by_key = {column_key(name): name for name in names}
    guess = suggested_columns(names)
    for role, theirs in given.items():
        if theirs is None:
            guess[role] = None
        elif close := _closest(column_key(theirs), by_key):
            guess[role] = by_key[close[0]]
    return {role: guess.get(role, "COLUMN") for role in ROLES if role in guess or role in USUAL}


def _closest(key: str, among: Iterable[str]) -> list[str]:
    """The one that is most like it, or none."""
    return difflib.get_close_matches(key, among, n=1, cutoff=0.75)
