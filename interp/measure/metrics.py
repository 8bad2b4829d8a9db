"""From the logits at the answer's positions to one value per example."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from typing import NoReturn

import torch
from jaxtyping import Float
from torch import Tensor

from interp.data.batch import Batch
from interp.devices import sent
from interp.errors import InputError, option, require_choice, shown
from interp.measure.generated import OF_TEXTS, Generated
from interp.models.tokens import PAD

Logits = Float[Tensor, "row answer token"]
Values = Float[Tensor, " row"]

MetricSpec = str | Callable[[Tensor, Batch], Tensor] | Generated | None
"""A metric's name, the user's own `function(logits, batch)` or `Generated`, or None for the usual one."""


@dataclass(frozen=True)
class Metric:
    name: str
    function: Callable[[Tensor, Batch, Tensor], Tensor]
    """Of the logits, the batch, and the logits of the clean, unedited run."""
    sign: int = 1
    """-1 if lower is better."""
    is_share_right: bool = False
    """Whether each example scores 1 or 0."""
    generated: Generated | None = None
    """If it judges generated texts. Then it has no `function` of the logits, and only `text_sweep` measures it."""
    of_several: Callable[[Tensor, Tensor], Tensor] | None = None
    """Where several answers are right: from its values for each, `[answer, row]`, and their lengths, which are 0 where
    a row has fewer. Without this, it reads the first answer."""


def of_best(values: Tensor, lengths: Tensor) -> Values:
    return values.masked_fill(lengths == 0, -torch.inf).amax(0)


def logprob_of_any(logprobs: Tensor, lengths: Tensor) -> Values:
    return logprobs.masked_fill(lengths == 0, -torch.inf).logsumexp(0)


def _prob_of_any(probabilities: Tensor, lengths: Tensor) -> Values:
    return probabilities.masked_fill(lengths == 0, 0).sum(0)


def _loss_of_any(losses: Tensor, lengths: Tensor) -> Values:
    """For each token of the first answer."""
    return -logprob_of_any(-losses * lengths, lengths) / lengths[0]


def _picked(values: Tensor, tokens: Tensor) -> Tensor:
    tokens = tokens.to(values.device)
    return values.gather(2, tokens.clamp(min=0)[:, :, None])[:, :, 0].masked_fill(tokens == PAD, 0).sum(1)


def _accuracy(logits: Logits, batch: Batch, clean: Logits) -> Values:
    """Teacher-forced, which for the whole answer is the same as greedy generation."""
    answers = batch.answers.to(logits.device)
    return ((logits.argmax(2) == answers) | (answers == PAD)).all(1).float()


def _logprob(logits: Logits, batch: Batch, clean: Logits) -> Values:
    return _picked(logits.log_softmax(2), batch.answers)


def _prob(logits: Logits, batch: Batch, clean: Logits) -> Values:
    return _logprob(logits, batch, clean).double().exp()


def _loss(logits: Logits, batch: Batch, clean: Logits) -> Values:
    return -_logprob(logits, batch, clean) / (batch.answers != PAD).sum(1).to(logits.device)


def _kl(logits: Logits, batch: Batch, clean: Logits) -> Values:
    before = clean.double().log_softmax(2)
    divergence = (before.exp() * (before - logits.double().log_softmax(2))).sum(2)
    after_the_end = batch.answers.to(logits.device) == PAD
    after_the_end[:, 0] = False  # a row with no answer still has its next token
    return divergence.masked_fill(after_the_end, 0).sum(1)


def _logit_diff(logits: Logits, batch: Batch, clean: Logits) -> Values:
    """For single tokens. Longer answers take a run each, and the sweep subtracts their `logprob`s."""
    assert batch.wrong is not None
    return _picked(logits, batch.answers) - _picked(logits, batch.wrong)


def _pair_accuracy(logits: Logits, batch: Batch, clean: Logits) -> Values:
    return (_logit_diff(logits, batch, clean) > 0).float()


def _prob_diff(logits: Logits, batch: Batch, clean: Logits) -> Values:
    """The probability of the answer and of all tokens above it on the scale, less that of those below."""
    scale = sent(batch.scale, logits.device)
    right = (scale == batch.answers.to(logits.device)).cummax(1).values
    return (logits[:, 0].softmax(1)[:, scale] * (2 * right - 1)).sum(1)


ACCURACY = Metric("accuracy", _accuracy, is_share_right=True, of_several=of_best)
LOGPROB = Metric("logprob", _logprob, of_several=logprob_of_any)
PROB = Metric("prob", _prob, of_several=_prob_of_any)
LOGIT_DIFF = Metric("logit_diff", _logit_diff)
PAIR_ACCURACY = Metric("pair_accuracy", _pair_accuracy, is_share_right=True)
LOSS = Metric("loss", _loss, -1, of_several=_loss_of_any)
KL = Metric("kl", _kl, -1)
PROB_DIFF = Metric("prob_diff", _prob_diff)
METRICS = {metric.name: metric for metric in (ACCURACY, LOGPROB, PROB, LOGIT_DIFF, PAIR_ACCURACY, LOSS, KL, PROB_DIFF)}
OF_PAIRS = {metric.name: metric for metric in (LOGIT_DIFF, PAIR_ACCURACY)}
"""Those that compare the answer with a wrong one."""


def scores_answer(metric: Metric) -> bool:
    """Whether it is one of ours that would give a number with no meaning for a row that has no answer."""
    return metric is not KL and metric in METRICS.values()


def choose_metric(spec: MetricSpec, batch: Batch, *, generates: bool = False) -> Metric:
    """`generates` says that the analysis can judge generated texts."""
    if isinstance(spec, str) and spec in OF_TEXTS:
        spec = Generated(spec)
    if isinstance(spec, Generated):
        return _of_texts(spec, batch, generates)
    if callable(spec):
        return _own_metric(spec)
    usual = "logprob" if batch.wrong is None else "logit_diff"
    name = (batch.metric or usual) if spec is None else spec
    require_choice("metric", name, [*METRICS, *OF_TEXTS] if generates else METRICS)
    if scores_answer(METRICS[name]):
        batch.check_answered("this analysis" if spec is None else f"the metric {name}")
    if name in OF_PAIRS and batch.wrong is None:
        raise InputError(f"{name} needs a wrong answer for each example: a `wrong` column, or a task's pairs()")
    if name == "prob_diff" and not batch.scale:
        raise InputError("prob_diff is for the greater-than data set, whose answers lie on a scale")
    if name in ("accuracy", "prob") and batch.scale:
        raise InputError(f"these examples have many right answers, so {name} does not apply; use prob_diff")
    return METRICS[name]


def _of_texts(generated: Generated, batch: Batch, generates: bool) -> Metric:
    def refuse(*_: object) -> NoReturn:
        raise InputError(
            f"{generated.name} judges generated text, which only measure, ablate and knockout can do; here, use a "
            f"metric of the logits, such as {option('metric', 'logprob')}, and then measure what you find with it"
        )

    if not generates:
        refuse()
    if generated.needs_answers:
        batch.check_answered(f"the metric {generated.name}")
    return Metric(generated.name, refuse, generated=generated)


def _own_metric(function: Callable[[Tensor, Batch], Tensor]) -> Metric:
    name = getattr(function, "__name__", "custom")
    try:
        signature(function).bind("logits", "batch")
    except TypeError:
        raise InputError(f"the metric {name} must take two arguments, (logits, batch)") from None
    except ValueError:  # it is built in, and does not say what it takes
        pass

    def values(logits: Tensor, batch: Batch, clean: Tensor) -> Tensor:
        result = function(logits, batch)
        try:
            return torch.as_tensor(result)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"{name} must return a tensor of one value per example, not {shown(result)}") from None

    return Metric(name, values)
