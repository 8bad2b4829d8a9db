"""Token ids in whatever container the user holds them, to one tensor padded on the right."""

from collections.abc import Iterable, Mapping, Set
from numbers import Integral, Number
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.errors import InputError, shown
from interp.models.tokens import PAD


def padded(rows: Any, name: str = "tokens") -> Int[Tensor, "row position"]:
    """Rows of any lengths as one tensor. A flat sequence is one token a row."""
    return _table(rows, name, "iu")


def read_ids(rows: Any, name: str, mask: Any = None) -> tuple[Int[Tensor, "row position"], Tensor | None]:
    """The ids, and which of them are real, if `mask` or a tokenizer's output says so."""
    if isinstance(rows, list | tuple) and rows and all(isinstance(row, Mapping) for row in rows):
        rows = {key: [row.get(key) for row in rows] for key in rows[0]}
    elif hasattr(rows, "columns") and "input_ids" in rows.columns:
        rows = dict(rows.items())
    elif isinstance(rows, Mapping) and is_flat(rows.get("input_ids")):  # the output for one text
        rows = {key: [row] for key, row in rows.items()}
    if isinstance(rows, Mapping):
        if "input_ids" not in rows:
            raise InputError(f"{name} has no `input_ids`, only {shown(list(rows))}; give rows of ids")
        if "token_type_ids" in rows and (padded(rows["token_type_ids"], "token_type_ids") > 0).any():
            raise InputError(f"{name} has `token_type_ids` other than 0, but every token is run as the first segment")
        rows, mask = rows["input_ids"], rows.get("attention_mask") if mask is None else mask
    tokens = padded(rows, name)
    return tokens, None if mask is None else _real(tokens, mask, name)


def is_flat(rows: Any) -> bool:
    """Whether these are single ids, and not rows of them."""
    if not isinstance(rows, list | tuple | range) and getattr(rows, "ndim", None) != 1:
        return False
    first = next(iter(rows), ())
    return isinstance(first, Number) or getattr(first, "ndim", None) == 0


def is_one_id(rows: Any) -> bool:
    return isinstance(rows, Integral) or getattr(rows, "ndim", None) == 0


def kept(tokens: Int[Tensor, "row position"], real: Bool[Tensor, "row position"]) -> Int[Tensor, "row position"]:
    """The real tokens, moved to the start of their rows."""
    order = (~real).int().argsort(dim=1, stable=True)
    return tokens.masked_fill(~real, PAD).gather(1, order)[:, : int(real.sum(1).max()) if len(real) else 0]


def rows_named(flags: Bool[Tensor, " row"], numbers: Int[Tensor, " row"] | None = None, listed: int = 10) -> str:
    """The flagged rows as a message names them: by their `numbers`, or else counted from 1."""
    found = (flags.nonzero()[:, 0] + 1 if numbers is None else numbers[flags.cpu()]).tolist()
    if len(found) == 1:
        return f"row {found[0]}"
    some = ", ".join(map(str, found[:listed])) + ", ..." * (len(found) > listed)
    return f"{len(found):,} of {len(flags):,} rows ({some})"


def _real(tokens: Tensor, mask: Any, name: str) -> Bool[Tensor, "row position"]:
    flags = _table(mask, f"the mask of {name}", "biuf")
    if flags.shape != tokens.shape:
        raise InputError(f"the mask has shape {tuple(flags.shape)}, but {name} has {tuple(tokens.shape)}")
    if (odd := ((flags != 0) & (flags != 1) & (tokens != PAD)).any(1)).any():
        raise InputError(f"{rows_named(odd)}: the mask of {name} must be 1 for each token and 0 for padding")
    real = (flags == 1) & (tokens != PAD)
    if (holed := (real[:, 1:] & ~real[:, :-1]).sum(1) + real[:, :1].sum(1) > 1).any():
        raise InputError(f"{rows_named(holed)}: the mask of {name} has a gap; padding may stand only at either end")
    return real


def _table(rows: Any, name: str, kinds: str) -> Int[Tensor, "row position"]:
    if hasattr(rows, "columns"):  # a DataFrame fills its short rows with NaN, which makes floats of their columns
        rows = [_filled(row) for row in rows.to_numpy(dtype=object, na_value=None).tolist()]
    if isinstance(rows, Tensor) or (isinstance(rows, np.ndarray) and rows.dtype != object):
        array = _whole(rows, name, kinds)
        if array.ndim not in (1, 2):
            raise InputError(f"{name} must be in rows, [example, position], not of shape {array.shape}")
        return torch.from_numpy(array[:, None] if array.ndim == 1 else array)
    if isinstance(rows, str | bytes | Mapping | Set) or not isinstance(rows, Iterable):
        raise InputError(f"{name} must be rows of token ids, not {shown(rows)}; for text, use read_prompts")
    arrays = [_whole(row, name, kinds) for row in rows]
    table = np.full((len(arrays), max((array.size for array in arrays), default=0)), PAD)
    for number, (line, array) in enumerate(zip(table, arrays, strict=True), 1):
        if array.ndim > 1 and array.shape[-1] != array.size:  # `to_tokens` gives one text as [1, position]
            raise InputError(f"row {number} of {name} must be one row of token ids, not of shape {array.shape}")
        line[: array.size] = array.ravel()
    return torch.from_numpy(table)


def _filled(cells: list[Any]) -> list[Any]:
    while cells and cells[-1] is None:
        cells.pop()
    return [int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in cells]


def _whole(values: Any, name: str, kinds: str) -> np.ndarray:
    """Always a copy, so that the user may go on to change the original."""
    if isinstance(values, Tensor):
        values = (values.float() if values.is_floating_point() else values).numpy(force=True)
    try:
        array = np.asarray(values.tolist() if getattr(values, "dtype", None) == np.dtype(object) else values)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} must be rows of whole numbers, but one row is {shown(values)}") from error
    if array.size and (array.dtype.kind not in kinds or (array.dtype.kind == "f" and (array % 1 != 0).any())):
        advice = "; for text, use read_prompts" if array.dtype.kind in "US" else ""
        raise InputError(f"{name} must be whole numbers, not {shown(array.ravel()[:4].tolist())}{advice}")
    return array.astype(np.int64, order="C")
