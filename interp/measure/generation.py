"""Free-running generation, with or without edits: greedy, sampled, or by beam search."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from numbers import Integral

import torch
from jaxtyping import Int
from torch import Tensor

from interp.backends.backend import Backend
from interp.data.batch import Batch
from interp.edits.edit import BoundEdit
from interp.edits.edited_pass import Pass
from interp.edits.source_run import SourceRun
from interp.edits.writes import Write
from interp.errors import InputError, shown
from interp.measure.recording import source_run, source_sites
from interp.measure.sampling import GREEDY, Sampling
from interp.measure.workers import spread
from interp.models.config import Config
from interp.models.endings import end_tokens
from interp.models.feed import Feed
from interp.models.text import Codec, TokenizerCodec
from interp.models.tokens import PAD, lengths, padded_to, trimmed, unpadded
from interp.progress import progress_bar

Limit = int | Int[Tensor, " row"]
"""The most tokens to write, in all rows or in each."""
Trials = Sequence[Sequence[BoundEdit]]

MAX_BEAM = 200
_LOGITS_AT_ONCE = 4_000_000
_CONTEXT = 4
"""Tokens: enough for any one character."""


def check_beam(beam: int) -> None:
    if not isinstance(beam, Integral) or not 1 <= beam <= MAX_BEAM:
        raise InputError(f"beam must be 1 to {MAX_BEAM}, not {shown(beam)}")


def generate(
    backend: Backend,
    batch: Batch,
    limit: Limit,
    edits: Sequence[BoundEdit] = (),
    beam: int = 1,
    sampling: Sampling = GREEDY,
    title: str | None = None,
) -> Int[Tensor, "row answer"]:
    """Each prompt's continuation of up to `limit` tokens. The batch's answers play no part. A `title` shows progress.

    A row ends with one of the model's end tokens, which is kept, or when the context is full. Negative positions of an
    edit count from the prompt's end, as they do when an answer is teacher-forced.
    """
    return Generation.of(backend, batch, limit, beam, sampling).run(backend, edits, title)


def extended_for_text(batch: Batch, limit: Limit, config: Config) -> Batch:
    """With placeholders for answers, each as long as generation could make it. They tell which positions there are.

    The engine is checked against the model on these. They are random tokens, since a long run of one token can magnify
    rounding errors until that check fails.
    """
    most = min(limit, config.n_ctx) if isinstance(limit, int) else limit
    steps = (config.n_ctx + 1 - lengths(batch.prompts)).clamp(max=most)
    if not config.generates:
        steps = steps.clamp(max=1)
    longest = int(steps.max())
    tokens = torch.randint(min(config.d_vocab, config.outputs), (longest,), generator=torch.Generator().manual_seed(0))
    is_written = torch.arange(longest) < steps[:, None]
    return replace(batch, answers=torch.where(is_written, tokens, PAD), wrong=None, other_answers=())


@dataclass(frozen=True, eq=False)
class Generation:
    """What is to be written, under whatever edits."""

    batch: Batch
    """As `extended_for_text` gives it."""
    ends: Sequence[int]
    beam: int
    sampling: Sampling

    @classmethod
    def of(
        cls, backend: Backend, batch: Batch, limit: Limit, beam: int = 1, sampling: Sampling = GREEDY
    ) -> "Generation":
        check_beam(beam)
        if beam > 1 and not backend.config.generates:
            raise InputError("beam search needs a model that writes its answer token by token")
        if beam > 1 and not sampling.is_greedy:
            raise InputError("beam search does not sample; give a beam or a temperature, not both")
        ends = end_tokens(backend.model, batch.codec) if backend.config.generates else []
        return cls(extended_for_text(batch, limit, backend.config), ends, int(beam), sampling)

    @property
    def longest(self) -> int:
        return self.batch.answers.shape[1]

    def run(self, backend: Backend, edits: Sequence[BoundEdit], title: str | None) -> Int[Tensor, "row answer"]:
        """Every row, under the same edits."""

        def work(backend: Backend, rows: Tensor) -> Tensor:
            return self.written(backend, rows, [edits], torch.zeros_like(rows))

        if title and backend.reason:
            title = f"{title} on hooks, with no KV cache"
        count = len(self.batch)
        found = torch.full((count, self.longest), PAD)
        with progress_bar(title or "", count, show=title is not None) as advance:
            for rows, written in spread(backend, self.chunks(backend, torch.arange(count), [edits]), work):
                found[rows] = written
                advance(len(rows))
        return trimmed(found)

    def chunks(self, backend: Backend, rows: Tensor, trials: Trials) -> Iterator[Tensor]:
        """Indices into `rows`, in groups that fit the memory budget."""
        if not len(rows):
            return
        patterns = any(part.site.kind == "pattern" for edit in chain(*trials) for part in edit.components)
        most = min(int(backend.memory_budget * _LOGITS_AT_ONCE) // backend.config.outputs, 2048)
        for chunk in backend.decoding_chunks(self.batch[rows], patterns=patterns, beam=self.beam):
            yield from chunk.chunk(math.ceil(len(chunk) / max(1, most // self.beam)))

    @torch.no_grad()
    def written(
        self, backend: Backend, rows: Tensor, trials: Trials, trial: Int[Tensor, " row"]
    ) -> Int[Tensor, "row longest"]:
        """Each row under the edits of its own `trial`. It is a pure function of the model, that row and those edits."""
        batch = self.batch[rows]
        feed = backend.feed(replace(batch, answers=batch.answers[:, :1]))
        read = source_sites(chain(*trials))
        sources = {source: source_run(backend, source[rows], sites) for source, sites in read.items()}
        first = Pass(backend.config, replace(feed, examples=rows.to(backend.device)), sources)
        best = self._search(backend, first, trials, trial.to(backend.device), lengths(batch.answers).to(backend.device))
        return padded_to(best.cpu(), self.longest)

    def texts(self, written: Int[Tensor, "row token"]) -> list[str]:
        """What was written for each row, without its end token."""
        rows = ([token for token in row if token != PAD and token not in self.ends] for row in written.tolist())
        pairs = zip(self.batch.prompts, rows, strict=True)
        return [_continuation(self.batch.codec, prompt, tokens) for prompt, tokens in pairs]

    def _search(self, backend: Backend, first: Pass, trials: Trials, trial: Tensor, steps: Tensor) -> Tensor:
        """Each row's best hypothesis, by mean log-probability a token. One that ends narrows the beam by one.

        The hypotheses still alive are one flat list, in order of row; `owner` is the row of each.
        """
        prompts = first.feed.tokens
        next_logits = backend.decoder()
        rows = len(prompts)
        device = prompts.device
        ends = prompts.new_tensor(self.ends)
        owner = torch.arange(rows, device=device)
        totals = torch.zeros(rows, device=device)
        width = torch.full_like(owner, self.beam)
        best = prompts.new_full((rows, int(steps.max())), PAD)
        best_mean = torch.full((rows,), -torch.inf, device=device)
        made = prompts[:, :0]
        current = first
        parent = None
        for step in range(1, best.shape[1] + 1):
            logits = next_logits(current.feed, _writes(current, trials, trial[owner]), parent)
            if not logits.amax().isfinite():
                raise InputError("the model's logits are not finite; in half precision, load it in float32")
            if self.beam == 1:
                parent = torch.arange(len(owner), device=device)
                token = self.sampling.choose(logits, current.feed.numbered(), step)
            else:
                extended = totals[:, None] + logits.log_softmax(1).float()
                parent, token, totals = _extended(extended, owner, width, self.beam)
            owner = owner[parent]
            made = torch.cat([made[parent], token[:, None]], 1)
            ended = (steps[owner] == step) | torch.isin(token, ends)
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


def _writes(current: Pass, trials: Trials, trial: Int[Tensor, " row"]) -> list[Write]:
    if len(trials) == 1:
        return current.writes(trials[0])
    writes = []
    for number in trial.unique().tolist():
        own = (trial == number)[:, None]
        for write in current.writes(trials[number]):
            writes.append(replace(write, where=write.where & own, changes=write.changes & own))
    return writes


def _continuation(codec: Codec, prompt: Tensor, tokens: list[int]) -> str:
    """SentencePiece drops the space at the start of what it decodes, so the prompt's end is decoded with the tokens."""
    if isinstance(codec, TokenizerCodec) and codec.architecture == "decoder":
        last = unpadded(prompt)[-_CONTEXT:]
        before, whole = codec.decode(last), codec.decode(last + tokens)
        if whole.startswith(before):
            return whole.removeprefix(before)
    return codec.decode(tokens)


def _continued(prompts: Feed, made: Tensor) -> Feed:
    """Each prompt with its new tokens straight after it."""
    count = made.shape[1]
    places = prompts.prompt_lengths[:, None] + torch.arange(count, device=made.device)
    tokens = padded_to(prompts.tokens, int(places.max()) + 1).scatter(1, places, made)
    return replace(prompts, tokens=tokens, scored=prompts.scored + count)


def _for_rows(sources: Mapping[Batch, SourceRun], rows: Tensor) -> dict[Batch, SourceRun]:
    return {batch: run.for_rows(rows) for batch, run in sources.items()}


def _extended(totals: Tensor, owner: Tensor, width: Tensor, beam: int) -> tuple[Tensor, Tensor, Tensor]:
    """From `totals[hypothesis, token]`, each row's `width` best: their parents, tokens and totals."""
    values, tokens = totals.topk(min(beam, totals.shape[1]))
    first = torch.searchsorted(owner, torch.arange(len(width), device=owner.device))
    table = values.new_full((len(width), beam, values.shape[1]), -torch.inf)
    table[owner, torch.arange(len(owner), device=owner.device) - first[owner]] = values
    kept, places = table.flatten(1).topk(beam)
    row, rank = ((torch.arange(beam, device=owner.device) < width[:, None]) & kept.isfinite()).nonzero().T
    parent = first[row] + places[row, rank] // values.shape[1]
    return parent, tokens[parent, places[row, rank] % values.shape[1]], kept[row, rank]
