"""What the model predicts, and how the answer stands in that."""

from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from analyses.common.evaluator import Evaluator
from analyses.common.evidence import answer_labels
from interp.measure.answer_logits import answer_logits
from interp.measure.metrics import LOGPROB
from interp.measure.reader import finite
from interp.measure.sweep import sweep

_LISTED = 10


@dataclass(frozen=True, eq=False)
class Prediction:
    likeliest: pd.DataFrame
    """`token` and `probability`, where the answer begins."""
    answer: pd.DataFrame
    """For each token of the answer, given those before it: `token`, `logprob`, `rank`, and the model's own
    `first_choice` with its `first_probability`."""
    baseline: Float[Tensor, " example"]
    """The metric, with nothing edited."""


@torch.no_grad()
def predict(evaluator: Evaluator) -> Prediction:
    logprobs = finite(answer_logits(evaluator.backend, evaluator.batch)[0].double()).log_softmax(1)
    tokens = evaluator.batch.answers[0]

    def labels(ids: Tensor) -> list[str]:
        return [answer_labels(evaluator, [token])[0] for token in ids.tolist()]

    ranked = logprobs[0].sort(descending=True, stable=True)
    likeliest = {"token": labels(ranked.indices[:_LISTED]), "probability": ranked.values[:_LISTED].exp().numpy()}
    own = logprobs.gather(1, tokens[:, None])
    first = logprobs.max(1)
    answer = {
        "token": answer_labels(evaluator, tokens.tolist()),
        "logprob": own[:, 0].numpy(),
        "rank": (logprobs > own).sum(1).numpy() + 1,
        "first_choice": labels(first.indices),
        "first_probability": first.values.exp().numpy(),
    }
    baseline = own.sum(0)
    if evaluator.metric is not LOGPROB:
        baseline = sweep(evaluator.backend, evaluator.batch, [], [evaluator.metric]).clean[0]
    return Prediction(pd.DataFrame(likeliest), pd.DataFrame(answer), baseline)
