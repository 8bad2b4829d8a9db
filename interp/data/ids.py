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
    rows = _by_field(rows)
    if isinstance(rows, Mapping):
        if "input_ids" not in rows:
            raise InputError(f"{name} has no `input_ids`, only {shown(list(rows))}; give rows of ids")
        if "token_type_ids" in rows and (padded(rows["token_type_ids"], "token_type_ids") > 0).any():
            raise InputError(f"{name} has `token_type_ids` other than 0, but every token is run as the first segment")
        if mask is None:
            mask = rows.get("attention_mask")
        rows = rows["input_ids"]
    tokens = padded(rows, name)
    if mask is None:
        return tokens, None
    return tokens, _real(tokens, mask, name)


def _by_field(rows: Any) -> Any:
    """A tokenizer's output, however it is held, as a mapping from each field to its rows. Bare ids stay as they are."""
    if isinstance(rows, list | tuple) and rows and all(isinstance(row, Mapping) for row in rows):
        return {key: [row.get(key) for row in rows] for key in rows[0]}
    if hasattr(rows, "columns") and "input_ids" in rows.columns:
        return dict(rows.items())
    if isinstance(rows, Mapping) and is_flat(rows.get("input_ids")):  # the output for one text
        return {key: [row] for key, row in rows.items()}
    return rows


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
    longest = int(real.sum(1).max()) if len(real) else 0
    return tokens.masked_fill(~real, PAD).gather(1, order)[:, :longest]


def rows_named(flags: Bool[Tensor, " row"], numbers: Int[Tensor, " row"] | None = None, listed: int = 10) -> str:
    """The flagged rows as a message names them: by their `numbers`, or else counted from 1."""
    flagged = flags.nonzero()[:, 0] + 1 if numbers is None else numbers[flags.cpu()]
    found = flagged.tolist()
    if len(found) == 1:
        return f"row {found[0]}"
    some = ", ".join(map(str, found[:listed]))
    if len(found) > listed:
        some += ", ..."
    return f"{len(found):,} of {len(flags):,} rows ({some})"


def _real(tokens: Tensor, mask: Any, name: str) -> Bool[Tensor, "row position"]:
    flags = _table(mask, f"the mask of {name}", "biuf")
    if flags.shape != tokens.shape:
        raise InputError(f"the mask has shape {tuple(flags.shape)}, but {name} has {tuple(tokens.shape)}")
    not_binary = ((flags != 0) & (flags != 1) & (tokens != PAD)).any(1)
    if not_binary.any():
        raise InputError(f"{rows_named(not_binary)}: the mask of {name} must be 1 for each token and 0 for padding")
    real = (flags == 1) & (tokens != PAD)
    runs = real[:, :1].sum(1) + (real[:, 1:] & ~real[:, :-1]).sum(1)
    if (runs > 1).any():
        raise InputError(f"{rows_named(runs > 1)}: the mask of {name} has a gap; padding may stand only at either end")
    return real


def _table(rows: Any, name: str, kinds: str) -> Int[Tensor, "row position"]:
    """`kinds` has NumPy's letter for each kind of number that is allowed."""
    if hasattr(rows, "columns"):  # a DataFrame fills its short rows with NaN, which makes floats of their columns
        rows = [_without_empty_end(row) for row in rows.to_numpy(dtype=object, na_value=None).tolist()]
    if isinstance(rows, Tensor) or (isinstance(rows, np.ndarray) and rows.dtype != object):
        array = _whole_numbers(rows, name, kinds)
        if array.ndim not in (1, 2):
            raise InputError(f"{name} must be in rows, [example, position], not of shape {array.shape}")
        return torch.from_numpy(array[:, None] if array.ndim == 1 else array)
    if isinstance(rows, str | bytes | Mapping | Set) or not isinstance(rows, Iterable):
        raise InputError(f"{name} must be rows of token ids, not {shown(rows)}; for text, use read_prompts")
    arrays = [_whole_numbers(row, name, kinds) for row in rows]
    longest = max((array.size for array in arrays), default=0)
    table = np.full((len(arrays), longest), PAD)
    for number, (line, array) in enumerate(zip(table, arrays, strict=True), 1):
        if array.ndim > 1 and array.shape[-1] != array.size:  # `to_tokens` gives one text as [1, position]
            raise InputError(f"row {number} of {name} must be one row of token ids, not of shape {array.shape}")
        line[: array.size] = array.ravel()
    return torch.from_numpy(table)


def _without_empty_end(cells: list[Any]) -> list[Any]:
    while cells and cells[-1] is None:
        cells.pop()
    return [int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in cells]


def _whole_numbers(values: Any, name: str, kinds: str) -> np.ndarray:
    """Always a copy, so that the user may go on to change the original."""
    if isinstance(values, Tensor):
        if values.is_floating_point():  # NumPy has no bfloat16
            values = values.float()
        values = values.numpy(force=True)
    holds_objects = getattr(values, "dtype", None) == np.dtype(object)
    try:
        array = np.asarray(values.tolist() if holds_objects else values)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} must be rows of whole numbers, but one row is {shown(values)}") from error
    has_fractions = array.dtype.kind == "f" and (array % 1 != 0).any()
    if array.size and (array.dtype.kind not in kinds or has_fractions):
        advice = "; for text, use read_prompts" if array.dtype.kind in "US" else ""
        raise InputError(f"{name} must be whole numbers, not {shown(array.ravel()[:4].tolist())}{advice}")
    return array.astype(np.int64, order="C")
