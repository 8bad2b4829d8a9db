"""Which of a table's columns hold the prompts and answers."""

import difflib
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from interp.data.roles import MESSAGES, OPTIONAL, ROLES, USUAL, column_key, may_hold, names_meant, suggested_columns
from interp.data.templates import Template
from interp.errors import UNDER_COMMAND, InputError, option, shown

TITLE_LINES = 50
"""How far down a header is looked for."""

ColumnNames = Mapping[str, str | None] | str | Sequence[str] | None
"""Our names to the user's, as a mapping or as `clean=prompt,answer=attribute`."""

_INDEX = re.compile(r"|unnamed: \d+(\.\d+)?|__index_level_\d+__")
"""What pandas leaves of an index that has no name."""
_LISTED = 30
_EXAMPLE = {"clean": "prompt", "answer": "target"}


class FieldColumn(NamedTuple):
    """What fills one field of a template."""

    name: str
    column: str
    place: int
    corrupt_place: int | None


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
    names: tuple[str, ...] = ()
    """Of all the columns."""
    fields: tuple[FieldColumn, ...] = ()
    """If a template makes the prompts."""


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
    template: Template | None = None
    records: str | None = None
    """The key under which an object holds the rows."""

    @classmethod
    def of(
        cls, columns: ColumnNames, *, strict: bool = True, template: str | None = None, records: str | None = None
    ) -> "Naming":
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
        conversations = any(column_key(ours) in MESSAGES for ours, _ in pairs)
        if conversations and template is not None:
            raise InputError(f"a template makes plain prompts, so leave out `messages`, and give {option('chat')}")
        return cls(given, strict, conversations, None if template is None else Template(template), records)

    @property
    def fields(self) -> list[str]:
        """The template's."""
        return self.template.names if self.template else []

    @property
    def asked(self) -> list[str]:
        """Every column that the user has named."""
        return [*filter(None, self.given.values()), *self.fields]

    def has_prompts(self, cells: Sequence[object]) -> bool:
        """Whether a table with these columns has the prompts, or all that the template makes them from."""
        names = [*map(column_key, cells)]
        has_clean = bool(self.spellings("clean") & {*names})
        fills = bool(self.fields) and all(has_clean if f == "clean" else names_meant(f, names) for f in self.fields)
        return fills or (has_clean and not (self.fields and self.strict))

    def has_all_asked(self, cells: Sequence[object]) -> bool:
        names = [*map(column_key, cells)]
        return all(names_meant(name, names) for name in self.asked)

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
        named += [name for name in self.fields if column_key(name) in keys]
        return len(named), len(suggested_columns(names[:100]))

    def has_required(self, cells: Sequence[object]) -> bool:
        keys = {*map(column_key, cells)}
        if self.template:
            return self.has_prompts(cells)
        return all(self.spellings(role) & keys for role in USUAL) or bool(self.spellings("clean") & keys & {*MESSAGES})

    def header(self, source: str, cells: Sequence[object]) -> Header:
        names = [str(cell).strip() for cell in cells]
        given = self._given_for(names)
        is_templated = self._is_templated(names)
        of_turns = {} if "clean" in given or is_templated else _columns_of_turns(names)
        conversations = bool(of_turns) or (self.conversations and "clean" in given)
        places = _places(source, names, of_turns | dict(given), conversations, is_templated)
        fields = tuple(_field_column(source, name, names, places) for name in self.fields if is_templated)
        if is_templated:
            places = _places_beside(source, fields, places, given)
        used = {*places.values(), *(at for each in fields for at in (each.place, each.corrupt_place))}
        spare = [name for place, name in enumerate(names) if place not in used and column_key(name) not in ROLES]
        notes = []
        for role in OPTIONAL:
            if role not in places and role not in given and not (is_templated and role == "corrupt"):
                notes += _passed_over(source, role, spare, given)
        if "answer" not in places and "answer" not in given:
            _check_misspelt_answer(source, spare, given)
        if "clean" not in given and not conversations and not fields and "messages" in map(column_key, spare):
            remedy = written({**given, "messages": "messages"})
            notes.append(f"The prompts are read from `clean`. To read the column `messages` instead, give {remedy}.")
        others = _others(names, places)
        return Header(tuple(map(places.get, ROLES)), others, tuple(notes), conversations, tuple(names), fields)

    def _is_templated(self, names: list[str]) -> bool:
        """Unless it is `strict`, a table that lacks the template's columns may have whole prompts in their place."""
        if not self.template or self.strict:
            return bool(self.template)
        return replace(self, strict=True).has_prompts(names) or not self.has_prompts(names)

    def _given_for(self, names: list[str]) -> Mapping[str, str | None]:
        """The user's names that apply to a table with these columns."""
        if self.strict:
            return self.given
        keys = {name.lower() for name in names}
        return {role: name for role, name in self.given.items() if not name or column_key(name) in keys}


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


def _places(
    source: str, names: list[str], given: Mapping[str, str | None], conversations: bool, is_templated: bool
) -> dict[str, int]:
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
        elif (role == "clean" and not is_templated) or given.get(role):
            raise _no_column(source, name or role, names, given, is_templated)
    if "wrong" in places and "answer" not in places and not conversations:
        raise _no_column(source, "answer", names, given, is_templated)
    return places


def _field_column(source: str, name: str, names: list[str], places: Mapping[str, int]) -> FieldColumn:
    """Its value in the corrupt prompt is in `corrupt_NAME` or, for the column `clean`, in `corrupt`."""
    meant = [names[places[name]]] if name in places else names_meant(name, names)
    if len(meant) != 1:
        problem = (
            f"could mean {_listed(meant)}"
            if meant
            else f"is no column of {source.removesuffix(',')}, which has {_listed(names)}"
        )
        raise InputError(f"{{{name}}} in the template {problem}. For a brace that is text, write {{{{ or }}}}")
    place = names.index(meant[0])
    if place == places.get("clean") and "corrupt" in places:
        return FieldColumn(name, meant[0], place, places["corrupt"])
    twins = names_meant(f"corrupt_{meant[0]}", names) or names_meant(f"corrupt_{name}", names)
    return FieldColumn(name, meant[0], place, names.index(twins[0]) if twins else None)


def _places_beside(
    source: str, fields: Sequence[FieldColumn], places: Mapping[str, int], given: Mapping[str, str | None]
) -> dict[str, int]:
    """The roles that are left when a template makes the prompts. `clean` and `corrupt` can only fill a field."""
    if places.get("clean") in [each.place for each in fields]:
        return dict(places)
    if "clean" in given:
        raise InputError(f"both a template and the column {given['clean']!r} are given for the prompts; leave one out")
    if "corrupt" in places:
        first = fields[0].column
        raise InputError(
            f"{source} has a column for `corrupt`, but the template makes the prompts. If it holds another {first}, "
            f"give {written({**given, 'clean': first})}; to go without it, give {written({**given, 'corrupt': None})}"
        )
    return {role: place for role, place in places.items() if role != "clean"}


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
    outermost = [key for key in by_key if "." not in key]
    near_misses = _closest(role, outermost) or [key for key in outermost if role in key]
    if near_misses:
        name = by_key[near_misses[0]]
        raise InputError(
            f"{source} has a column {name!r} but none named `{role}`; give {written({**given, role: name})} to read "
            f"it, or {written({**given, role: None})} to go without"
        )
    contents = "answers" if role == "wrong" else "prompts"
    return [
        f"The column {name!r} is not read. If it holds the {role} {contents}, name it `{role}`, or give "
        f"{written({**given, role: name})}. If not, {written({**given, role: None})} ends this warning."
        for name in by_key.values()
        if may_hold(name, role) or column_key(name).endswith(f".{role}")
    ]


def _check_misspelt_answer(source: str, spare: list[str], given: Mapping[str, str | None]) -> None:
    by_key = {column_key(name): name for name in spare}
    for key in _closest("answer", [key for key in by_key if "." not in key]):
        raise InputError(
            f"{source} has a column {by_key[key]!r} but none named `answer`; give "
            f"{written({**given, 'answer': by_key[key]})} to read it, or {written({**given, 'answer': None})} to go "
            "without"
        )


def _listed(names: list[str]) -> str:
    names = [each for each in names if not _INDEX.fullmatch(column_key(each))]
    listed = ", ".join(repr(each[:60]) for each in names[:_LISTED])
    return f"{listed}, ..." if len(names) > _LISTED else listed or "none"


def _no_column(
    source: str, name: str, names: list[str], given: Mapping[str, str | None], is_templated: bool
) -> InputError:
    names = [each for each in names if not _INDEX.fullmatch(column_key(each))]
    whole, _, item = name.rpartition(".")
    if item.isdecimal() and whole in names:
        return InputError(f"{source} has no item {item} in `{whole}`; items are counted from 0")
    guess = _corrected(given, names[:2000])
    if is_templated and "clean" not in given:
        del guess["clean"]
        return InputError(f"{source} has no `{name}` column; it has {_listed(names)}. Perhaps {written(guess)}")
    remedy = written(guess)
    if guess["clean"] == "COLUMN" and names:
        template = option("template", "TEXT").replace("TEXT", repr(f"... {{{names[0][:60]}}} ..."))
        remedy += f". To make the prompts from columns, give {template} in place of clean"
    return InputError(
        f"{source} has no `{name}` column; it has {_listed(names)}. Say which hold the prompt (clean) and the "
        f"answer, with corrupt and wrong optional; perhaps {remedy}"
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
