"""Free-running greedy generation, with or without an edit."""

from dataclasses import replace

import torch
from jaxtyping import Int
from torch import Tensor

from interp.config import Config
from interp.data import PAD, Batch, lengths, trimmed
from interp.edits import Edit
from interp.executor import Executor
from interp.metrics import Metric
from interp.sweep import sweep

_NEXT_TOKEN = Metric("next token", lambda logits, batch, clean: logits[:, -1].argmax(1))


def room_for(config: Config, batch: Batch, limit: int | Int[Tensor, " row"]) -> Int[Tensor, " row"]:
    """How many tokens each row may be given."""
    room = (config.n_ctx + 1 - lengths(batch.prompts)).minimum(torch.as_tensor(limit))
    return room if config.generates else room.clamp(max=1)


def generate(
    executor: Executor,
    batch: Batch,
    limit: int | Int[Tensor, " row"],
    *,
    edit: Edit | None = None,
    donors: Batch | None = None,
) -> Int[Tensor, "row answer"]:
    """Up to `limit` tokens after each prompt. A row ends with its end token, or when the context is full.

    An edit takes `other` activations from `donors`, or without them from the corrupt prompt, continued alike.
    """
    room = room_for(executor.config, batch, limit)
    made, end = torch.full((len(batch), int(room.max())), PAD), batch.codec.special("end")
    rows = torch.arange(len(batch))
    for step in range(made.shape[1]):
        rows = rows[room[rows] > step]
        if not len(rows):
            break
        so_far = replace(batch[rows], answers=made[rows, : step + 1].clamp(min=0), wrong=None)
        other = None
        if edit and edit.source == "other":
            other = so_far.corrupted() if donors is None else donors[rows]
        measured = sweep(executor, so_far, [edit] if edit else [], [_NEXT_TOKEN], other=other)
        made[rows, step] = (measured.edited[0, 0] if edit else measured.clean[0]).long()
        if end is not None:
            rows = rows[made[rows, step] != end]
    return trimmed(made)
