"""What the logits of each answer token say, gathered from the chunks of a batch."""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backends.backend import Backend
from interp.data.batch import Batch
from interp.edits.edit import BoundEdit
from interp.measure.recording import outcomes
from interp.models.tokens import PAD


def answer_logits(backend: Backend, batch: Batch, edits: Sequence[BoundEdit] = ()) -> Float[Tensor, "row answer token"]:
    """On the CPU. Past the end of a row's answer they mean nothing."""
    logits = torch.zeros(*batch.answers.shape, backend.config.outputs)
    return _fill(logits, backend, batch, edits, lambda chunk_logits, _: chunk_logits)


def answer_logprobs(backend: Backend, batch: Batch, edits: Sequence[BoundEdit] = ()) -> Float[Tensor, "row answer"]:
    """Of each right token, and zero past the end of an answer. Only one chunk's logits are held at a time."""
    return _fill(torch.zeros(batch.answers.shape), backend, batch, edits, _logprobs)


def _logprobs(logits: Tensor, answers: Tensor) -> Tensor:
    right = logits.log_softmax(2).gather(2, answers.clamp(min=0)[:, :, None])[:, :, 0]
    return right.masked_fill(answers == PAD, 0)


def _fill(
    result: Tensor, backend: Backend, batch: Batch, edits: Sequence[BoundEdit], read: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """`read` is given a chunk's logits and its answers."""
    for rows, _, outcome in outcomes(backend, batch, (), edits, logits=True):
        width = outcome.logits.shape[1]
        result[rows, :width] = read(outcome.logits.float().cpu(), batch.answers[rows, :width])
    return result
