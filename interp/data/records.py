"""The rows of a list of objects, and of one object that holds a table."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pandas as pd

from interp.data.header import Header, Naming, Record
from interp.data.messages import is_conversation
from interp.data.nested import Steps, dotted, field_of, is_list, nested_fields
from interp.data.roles import names_meant
from interp.errors import InputError, option, shown

Placed = tuple[str, object]
"""Where a value stands in its source, and the value."""

_LISTED = 20


def named_records(source: str, values: Iterable[Placed], naming: Naming, kind: str) -> Iterator[Record]:
    """From mappings, whose keys may differ from one to the next. The nested fields are those of the first."""
    headers: dict[tuple[object, ...], Header] = {}
    nested = None
    for where, value in values:
        if is_conversation(value):
            value = {"messages": value}
        if not isinstance(value, Mapping):
            raise InputError(f"{source}, {where}: expected {kind} with clean and answer, not {shown(value)}")
        if nested is None:
            nested = nested_fields(value, naming.asked)
        keys = tuple(value)
        if keys not in headers:
            headers[keys] = naming.header(f"{source}, {where},", [*keys, *nested])
        yield where, headers[keys], [*value.values(), *(field_of(value, steps) for steps in nested.values())]


def rows_in(source: str, whole: Mapping[Any, Any], naming: Naming) -> Iterable[Placed] | None:
    """Of one object that is a table, or has one under a key. None if it is a single row."""
    tables = _tables(whole)
    if naming.records is not None and (naming.strict or names_meant(naming.records, tables)):
        return _rows(source, _chosen(source, tables, naming.records), f" of {naming.records}")
    columns = [*whole, *nested_fields(whole, naming.asked)]
    of_tables = {name: _columns(source, table, naming) for name, table in tables.items()}
    with_prompts = [name for name, own in of_tables.items() if naming.has_prompts(own)]
    complete = [name for name in with_prompts if naming.has_all_asked(of_tables[name])]
    if naming.has_prompts(columns) and (naming.has_all_asked(columns) or not complete):
        return _rows(source, whole) if _is_table(whole) else None
    lists = {name: table for name, table in tables.items() if _is_list_of_objects(table)}
    if _is_split(whole) or (_is_table(whole) and not lists and not _holds_tables(whole, tables, naming)):
        return _rows(source, whole)
    fitting = complete or with_prompts or list(lists)
    if len(fitting) > 1:
        largest = max(fitting, key=lambda name: len(tables[name]))
        raise InputError(
            f"{source} holds several tables, {_listed(fitting)}; choose one, as in {option('records', largest)}"
        )
    return _rows(source, tables[fitting[0]], f" of {fitting[0]}") if fitting else None


def _tables(whole: Mapping[Any, Any], steps: Steps = ()) -> dict[str, Any]:
    """What may be a table inside it, by its dotted name."""
    found = {}
    for key, value in whole.items():
        inner = (*steps, key)
        if _is_list_of_objects(value) or (isinstance(value, Mapping) and _is_table(value)):
            found[dotted(inner)] = value
        if isinstance(value, Mapping) and len(inner) < 4:
            inside = _tables(value, inner)
            if any(map(_is_list_of_objects, inside.values())):  # it only holds tables
                found.pop(dotted(inner), None)
                found |= inside
    return found


def _holds_tables(whole: Mapping[Any, Any], tables: Mapping[str, Any], naming: Naming) -> bool:
    """Whether it is like `{"train": {"clean": [...]}, "test": ...}`, and not rows by their names."""
    return any(naming.has_prompts(list(table)) and all(map(is_list, table.values())) for table in tables.values())


def _is_list_of_objects(value: Any) -> bool:
    """The turns of a conversation are one prompt, and no table."""
    if not is_list(value) or not len(value) or (is_conversation(value) and _are_turns(value)):
        return False
    return isinstance(value[0], Mapping) or is_conversation(value[0])


def _are_turns(objects: Any) -> bool:
    return "role" in objects[0] or {"from", "value"} <= {*objects[0]}


def _is_table(whole: Mapping[Any, Any]) -> bool:
    """Whether it has a list or an object for each column, or an object for each row."""
    values = list(whole.values())
    are_columns = all(is_list(value) and not is_conversation(value) for value in values)
    return bool(values) and (are_columns or _is_split(whole) or all(isinstance(value, Mapping) for value in values))


def _is_split(whole: Mapping[Any, Any]) -> bool:
    """As pandas writes with `orient="split"`."""
    return {"columns", "data"} <= {*whole} <= {"columns", "index", "data"}


def _columns(source: str, table: Any, naming: Naming) -> list[Any]:
    """Those of its first row."""
    try:
        _, first = next(iter(_rows(source, table)))
    except (InputError, StopIteration):
        return []
    if not isinstance(first, Mapping):
        return ["messages"] if is_conversation(first) else []
    return [*first, *nested_fields(first, naming.asked)]


def _chosen(source: str, tables: Mapping[str, Any], name: str) -> Any:
    meant = names_meant(name, tables)
    if len(meant) > 1:
        raise InputError(f"in {source}, the key {shown(name)} could mean {_listed(meant)}; give it in full")
    if not meant:
        raise InputError(f"{source} has no table under the key {shown(name)}; it has {_listed(tables) or 'none'}")
    return tables[meant[0]]


def _listed(names: Iterable[str]) -> str:
    listed = [repr(name[:60]) for name in names]
    return ", ".join(listed[:_LISTED] + ["..."] * (len(listed) > _LISTED))


def _rows(source: str, table: Any, within: str = "") -> Iterable[Placed]:
    if isinstance(table, Mapping) and _has_row_for_each_key(table):
        return ((f"item {key!r}{within}", row) for key, row in table.items())
    if isinstance(table, Mapping):
        table = _from_columns(source, table).to_dict("records")
    return ((f"item {number}{within}", row) for number, row in enumerate(table, 1))


def _has_row_for_each_key(table: Mapping[Any, Any]) -> bool:
    """pandas also writes an object for each column, whose keys are the rows' numbers."""
    first = next(iter(table.values()))
    return isinstance(first, Mapping) and not all(str(key).isdecimal() for key in first)


def _from_columns(source: str, table: Mapping[Any, Any]) -> pd.DataFrame:
    try:
        if _is_split(table):
            return pd.DataFrame(table["data"], columns=table["columns"], dtype=object)
        return pd.DataFrame(dict(table), dtype=object)
    except (ValueError, TypeError) as error:
        raise InputError(f"{source} must hold a list for each column, all of one length") from error
