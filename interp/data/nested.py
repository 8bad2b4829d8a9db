"""Fields inside a record, as columns with dotted names: `rewrite.prompt`, or `answers.0` for a list's first item."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from interp.data.roles import column_key

Steps = tuple[Any, ...]
"""The keys and indices that lead to a field."""

_DEEPEST = 10


def is_list(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def dotted(steps: Steps) -> str:
    return ".".join(str(step).strip() for step in steps)


def nested_fields(record: Mapping[Any, Any], asked: Collection[str] = ()) -> dict[str, Steps]:
    """By name. A list is entered only at the items that an `asked` name goes through."""
    wanted = [f"{column_key(name)}." for name in asked]
    taken = {*map(column_key, record)}
    found = {dotted(steps): steps for key, value in record.items() for steps in _inside(value, (key,), wanted)}
    return {name: steps for name, steps in found.items() if column_key(name) not in taken}


def _inside(value: Any, steps: Steps, wanted: list[str]) -> Iterator[Steps]:
    keys = list(value) if isinstance(value, Mapping) else []
    if is_list(value) and wanted:
        prefix = dotted(steps).lower()
        keys = [at for at in range(len(value)) if any(name.startswith(f"{prefix}.{at}.") for name in wanted)]
    for key in keys if len(steps) < _DEEPEST else ():
        inner = (*steps, key)
        if not isinstance(value[key], Mapping) or f"{dotted(inner).lower()}." in wanted:
            yield inner
        yield from _inside(value[key], inner, wanted)


def field_of(record: Any, steps: Steps) -> Any:
    """None if the record lacks it."""
    for step in steps:
        if isinstance(record, Mapping):
            record = record.get(step)
        elif is_list(record) and isinstance(step, int) and step < len(record):
            record = record[step]
        else:
            return None
    return record
