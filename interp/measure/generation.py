"""Free-running generation by beam search, with or without edits. A beam of 1 is greedy."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral

import torch
from jaxtyping import Int
from torch import Tensor

from interp.backends.backend import Backend
from interp.backends.chunking import in_chunks
from interp.data.batch import Batch
from interp.edits.edit import BoundEdit
from interp.edits.edited_pass import Pass
from interp.edits.source_run import SourceRun
from interp.errors import InputError, shown
from interp.measure.recording import source_run, source_sites
from interp.models.feed import Feed
from interp.models.tokens import PAD, lengths, trimmed

MAX_BEAM = 200
_LOGITS_AT_ONCE = 4_000_000


def check_beam(beam: int) -> None:
    if not isinstance(beam, Integral) or not 1 <= beam <= MAX_BEAM:
        raise InputError(f"beam must be 1 to {MAX_BEAM}, not {shown(beam)}")


@torch.no_grad()
def generate(
    backend: Backend, batch: Batch, limit: int | Int[Tensor, " row"], edits: Sequence[BoundEdit] = (), beam: int = 1
) -> Int[Tensor, "row answer"]:
    """Each prompt's best continuation of up to `limit` tokens, by mean log-probability a token.

    A row ends with its end token, or when the context is full. A hypothesis that ends leaves the beam and narrows it
    by one. Negative positions of an edit count from the prompt's end, as they do when an answer is teacher-forced.
    """
    check_beam(beam)
    config = backend.config
    if beam > 1 and not config.generates:
        raise InputError("beam search needs a model that writes its answer token by token")
    steps = (config.n_ctx + 1 - lengths(batch.prompts)).minimum(torch.as_tensor(limit))
    steps = steps if config.generates else steps.clamp(max=1)

    def work(backend: Backend, rows: Tensor) -> Tensor:
        feed = backend.feed(replace(batch[rows], answers=batch.answers[rows, :1]))
        sources = {source: source_run(backend, source[rows], read) for source, read in source_sites(edits).items()}
        first = Pass(config, replace(feed, examples=rows.to(backend.device)), sources)
        return _search(backend, first, edits, int(steps[rows[0]]), int(beam), batch.codec.special("end")).cpu()

    # Rows of one shape need no padding, so none can depend on its neighbours.
    sizes = torch.stack([lengths(batch.prompts), lengths(batch.inputs), steps], 1)
    shapes = sizes.unique(dim=0, return_inverse=True)[1]
    size = max(1, min(_LOGITS_AT_ONCE // config.outputs, 2048) // beam)
    chunks = [rows for shape in shapes.unique() for rows in (shapes == shape).nonzero()[:, 0].split(size)]
    best = torch.full((len(batch), int(steps.max())), PAD)
    for rows, found in in_chunks(backend, chunks, work):
        best[rows, : found.shape[1]] = found
    return trimmed(best)


def _search(
    backend: Backend, first: Pass, edits: Sequence[BoundEdit], steps: int, beam: int, end: int | None
) -> Tensor:
    """The hypotheses still alive are one flat list, in order of row; `owner` is the row of each."""
    prompts = first.feed.tokens
    next_logits = backend.decoder()
    rows = len(prompts)
    device = prompts.device
    owner = torch.arange(rows, device=device)
    totals = torch.zeros(rows, device=device)
    width = torch.full_like(owner, beam)
    best = prompts.new_full((rows, steps), PAD)
    best_mean = torch.full((rows,), -torch.inf, device=device)
    made = prompts[:, :0]
    current = first
    parent = None
    for step in range(1, steps + 1):
        logits = next_logits(current.feed, current.writes(edits), parent)
        if not logits.amax().isfinite():
            raise InputError("the model's logits are not finite; in half precision, load it in float32")
        parent, token, totals = _extended(totals[:, None] + logits.log_softmax(1).float(), owner, width, beam)
        owner = owner[parent]
        made = torch.cat([made[parent], token[:, None]], 1)
        ended = torch.full_like(token, step == steps).bool()
        if end is not None:
            ended |= token == end
        for index in ended.nonzero()[:, 0].tolist():
            row = int(owner[index])
            width[row] -= 1
            if totals[index] / step > best_mean[row]:
                best[row, :step] = made[index]
                best_mean[row] = totals[index] / step
        if ended.all():
            break
        parent, owner, totals, made = (values[~ended] for values in (parent, owner, totals, made))
        current = Pass(first.config, _continued(first.feed[owner], made), _for_rows(first.sources, owner))
    return best


def _continued(prompts: Feed, made: Tensor) -> Feed:
    return replace(prompts, tokens=torch.cat([prompts.tokens, made], 1), scored=prompts.scored + made.shape[1])


def _for_rows(sources: Mapping[Batch, SourceRun], rows: Tensor) -> dict[Batch, SourceRun]:
    return {batch: run.for_rows(rows) for batch, run in sources.items()}


def _extended(totals: Tensor, owner: Tensor, width: Tensor, beam: int) -> tuple[Tensor, Tensor, Tensor]:
    """From `totals[hypothesis, token]`, each row's `width` best: their parents, tokens and totals."""
    # Of tied tokens, `max` takes the first, as `accuracy` does; `topk` takes any.
    values, tokens = totals.max(1, keepdim=True) if beam == 1 else totals.topk(min(beam, totals.shape[1]))
    first = torch.searchsorted(owner, torch.arange(len(width), device=owner.device))
    table = values.new_full((len(width), beam, values.shape[1]), -torch.inf)
    table[owner, torch.arange(len(owner), device=owner.device) - first[owner]] = values
    kept, places = table.flatten(1).topk(beam)
    row, rank = ((torch.arange(beam, device=owner.device) < width[:, None]) & kept.isfinite()).nonzero().T
    parent = first[row] + places[row, rank] // values.shape[1]
    return parent, tokens[parent, places[row, rank] % values.shape[1]], kept[row, rank]
