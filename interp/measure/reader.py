"""How some examples are fed to a model, and their logits read, for the metrics at hand."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backends.backend import Backend
from interp.data.batch import Batch
from interp.errors import InputError
from interp.measure.by_token import at_each_token
from interp.measure.metrics import LOGIT_DIFF, LOGPROB, OF_PAIRS, Metric, logprob_of_any
from interp.models.tokens import lengths


def needs_two_runs(batch: Batch, metrics: Sequence[Metric]) -> bool:
    """A logit difference takes a run for the wrong answer, unless it and the one right answer are a token each."""
    if batch.wrong is None or not any(metric in OF_PAIRS.values() for metric in metrics):
        return False
    return bool(batch.other_answers) or max(batch.answers.shape[1], batch.wrong.shape[1]) > 1


def needs_two_columns(metrics: Sequence[Metric], two_runs: bool) -> bool:
    """Whether the logits of the right and the wrong answer are all that the metrics read."""
    return {*metrics} <= {*OF_PAIRS.values()} and not two_runs


class Reader:
    def __init__(
        self, backend: Backend, batch: Batch, metrics: Sequence[Metric], two_runs: bool, examples: Tensor
    ) -> None:
        """`examples` are the rows' numbers in the whole batch."""
        self._metrics = metrics
        self._count = len(batch)
        self._two_runs = two_runs
        reads_every_answer = two_runs or any(metric.of_several for metric in metrics)
        right = [batch.answers, *batch.other_answers] if reads_every_answer else [batch.answers]
        self.right_answers = len(right)
        """How many runs of the examples are of right answers. They come first."""
        self._lengths = torch.stack([*map(lengths, right)]).to(backend.device) if len(right) > 1 else None
        self._batch = self.rows_of(batch)
        examples = examples.repeat(self.right_answers + two_runs)
        self.feed = replace(backend.feed(self._batch), examples=examples.to(backend.device))
        self.columns = None
        if needs_two_columns(metrics, two_runs) and batch.wrong is not None:
            self.columns = torch.cat([batch.answers, batch.wrong], 1).to(backend.device)
            self._batch = replace(batch, answers=torch.zeros_like(batch.answers), wrong=torch.ones_like(batch.answers))
        self._batch = self._batch.on(backend.device)

    @property
    def answers(self) -> Tensor:
        """As columns of the logits."""
        return self._batch.answers

    def rows_of(self, batch: Batch) -> Batch:
        """As many examples, laid out as these are fed: once for each answer that takes a run of its own."""
        if self.right_answers == 1 and not self._two_runs:
            return batch
        return batch.with_each_answer(self.right_answers, self._two_runs)

    def scores(self, logits: Tensor, clean: Tensor) -> Float[Tensor, "metric row"]:
        """On the model's device, with a gradient if the logits have one. NaN if they are not finite: see `finite`."""
        top = logits.detach().amax()
        with torch.set_grad_enabled(logits.requires_grad):
            return torch.stack([self._score(metric, logits, clean) for metric in self._metrics]) + (top - top)

    def scores_and_tokens(self, logits: Tensor, clean: Tensor, tokens: int) -> Float[Tensor, "metric row"]:
        """The `scores` and, after them, the first metric at each of so many tokens of the answer."""
        scores = self.scores(logits, clean)
        if tokens <= 1:
            return torch.cat([scores, scores[:tokens]])
        subtract = self._two_runs and self._metrics[0] is LOGIT_DIFF
        values = at_each_token(LOGPROB if subtract else self._metrics[0], logits, self._batch, clean)
        values = values[: self._count] - values[self._count :] if subtract else values[: self._count]
        return torch.cat([scores, torch.nn.functional.pad(values, (0, tokens - values.shape[1])).T])

    def _score(self, metric: Metric, logits: Tensor, clean: Tensor) -> Tensor:
        subtract = self._two_runs and metric in OF_PAIRS.values()
        values = (LOGPROB if subtract else metric).function(logits, self._batch, clean).to(logits.device).double()
        if values.shape != (len(logits),):
            raise InputError(f"{metric.name} must give one value per example, {len(logits)}, not {tuple(values.shape)}")
        by_run = values.view(-1, self._count)
        combine = logprob_of_any if subtract else metric.of_several
        right = by_run[0]
        if self._lengths is not None and combine is not None:
            right = combine(by_run[: self.right_answers], self._lengths.to(logits.device))
        if not subtract:
            return right
        difference = right - by_run[-1]
        return difference if metric is LOGIT_DIFF else (difference > 0).double()


def finite(scores: Tensor) -> Tensor:
    """Scores brought to the CPU and checked. Do it for many at once, since a GPU must stop to hand them over."""
    if not (scores := scores.cpu()).isfinite().all():
        raise InputError(
            "on some example the model's logits, or the metric, are not finite; in half precision, load it in float32"
        )
    return scores
