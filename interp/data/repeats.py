"""Which examples are the same."""

import hashlib

import numpy as np
from jaxtyping import Int
from torch import Tensor

from interp.data.batch import Batch
from interp.models.tokens import trimmed


def distinct_numbers(*tokens: Int[Tensor, "row _"] | None) -> Int[np.ndarray, " row"]:
    """A number for each row, from 0 in order of first appearance. Rows that agree in all these tokens share one."""
    seen: dict[bytes, int] = {}
    rows = np.hstack([part.numpy() for part in tokens if part is not None])
    return np.array([seen.setdefault(row.tobytes(), len(seen)) for row in rows], dtype=np.int64)


def example_numbers(batch: Batch) -> Int[np.ndarray, " row"]:
    """Rows share a number if they are copies of one example."""
    return distinct_numbers(*_tokens(batch))


def copies(numbers: Int[np.ndarray, " row"]) -> Int[np.ndarray, " row"]:
    """For each row, how many rows have its number."""
    return np.bincount(numbers)[numbers]


def batch_hash(batch: Batch) -> str:
    """The same for batches of the same examples in the same order."""
    digest = hashlib.sha256()
    for part in _tokens(batch):
        if part is None:
            digest.update(b"none")
        else:
            values = trimmed(part).numpy()
            digest.update(repr(values.shape).encode() + values.tobytes())
    return digest.hexdigest()


def _tokens(batch: Batch) -> tuple[Tensor | None, ...]:
    return batch.source, batch.prompts, batch.answers, batch.wrong, batch.corrupt, *batch.other_answers
