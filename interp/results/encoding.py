"""How the values of a record are written as strict JSON and tensors.

What JSON cannot hold is an object with a single key that starts with `$`:

    {"$tensor": NAME}                                  an array of numbers or booleans
    {"$bytes": NAME}                                   bytes, in a tensor of uint8
    {"$table": {"index": VALUES, "columns": OBJECT}}   a table; VALUES is a tensor or a list
    {"$tuple": [...]}
    {"$float": "nan"}                                  also "inf" and "-inf"
    {"$pairs": [[KEY, VALUE], ...]}                    a mapping with a key that is not text, or starts with `$`
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from pydantic import BaseModel

Tensors = dict[str, np.ndarray]


def encode(value: Any, tensors: Tensors) -> Any:
    """Arrays are added to `tensors`. A value of any other kind, such as a date in a user's column, becomes text."""
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, str | bool | int | float):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"$tensor": _add_tensor(value, tensors)}
    if isinstance(value, np.ndarray | np.generic):
        return encode(value.tolist(), tensors)
    if isinstance(value, list | range):
        return [encode(item, tensors) for item in value]
    if isinstance(value, tuple):
        return {"$tuple": encode(list(value), tensors)}
    if isinstance(value, BaseModel):
        return _encode_mapping(vars(value), tensors)
    if isinstance(value, Mapping):
        return _encode_mapping(value, tensors)
    if isinstance(value, bytes):
        return {"$bytes": _add_tensor(np.frombuffer(value, np.uint8), tensors)}
    if isinstance(value, pd.DataFrame):
        columns = {name: column.to_numpy() for name, column in value.items()}
        return {"$table": encode({"index": value.index.to_numpy(), "columns": columns}, tensors)}
    if value is pd.NA or value is pd.NaT:
        return None
    return str(value)


def decode(value: Any, tensors: Tensors) -> Any:
    if isinstance(value, list):
        return [decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    decoded = {key: decode(item, tensors) for key, item in value.items()}
    match decoded:
        case {"$tensor": name}:
            return tensors[name]
        case {"$bytes": name}:
            return tensors[name].tobytes()
        case {"$table": table}:
            return pd.DataFrame(table["columns"], index=table["index"])
        case {"$tuple": items}:
            return tuple(items)
        case {"$float": text}:
            return float(text)
        case {"$pairs": pairs}:
            return dict(pairs)
    return decoded


def _encode_mapping(mapping: Mapping[Any, Any], tensors: Tensors) -> dict[str, Any]:
    if all(isinstance(key, str) and not key.startswith("$") for key in mapping):
        return {key: encode(item, tensors) for key, item in mapping.items()}
    pairs = [list(pair) for pair in mapping.items()]
    return {"$pairs": encode(pairs, tensors)}


def _add_tensor(array: np.ndarray, tensors: Tensors) -> str:
    name = str(len(tensors))
    tensors[name] = np.ascontiguousarray(array)
    return name
