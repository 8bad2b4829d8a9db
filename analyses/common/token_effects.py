"""The table behind `Scores.per_token`."""

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from torch import Tensor

from analyses.common.evaluator import Evaluator
from analyses.common.evidence import answer_labels
from interp.measure.reader import needs_two_runs
from interp.measure.sweep import Measured
from interp.models.tokens import unpadded
from interp.results.effects import KEYS, Effects
from interp.results.result import PER_TOKEN


def token_drops(evaluator: Evaluator, effects: Effects, tokens: Measured | None) -> dict[str, pd.DataFrame]:
    """Each token's value unedited, less its value under each edit. No table if tokens were not measured."""
    if tokens is None:
        return {}
    return token_effects(evaluator, effects, tokens.clean[:, None] - tokens.edited)


def token_effects(
    evaluator: Evaluator,
    effects: Effects,
    values: Float[Tensor, "index row example"],
    first_index: Int[Tensor, " example"] | None = None,
) -> dict[str, pd.DataFrame]:
    """A row for each measured row of `effects`, example and token. If the effects are shares of a gap, so are these.

    `first_index` is where in each answer the scored tokens begin, if not at its start.
    """
    tokens = _tokens(evaluator)
    example = tokens.example.to_numpy()
    rows = np.flatnonzero(effects.measured)
    found = values.double().numpy()[tokens["index"].to_numpy(), rows[:, None], example]
    if (gaps := effects.terms[0].gaps) is not None:
        found = found / effects.mean_gap(gaps)[rows, None]
    found = np.where(effects.counted[rows[:, None], example], found, np.nan)
    if first_index is not None:
        tokens["index"] += first_index.numpy()[example]

    names = effects.rows.filter(KEYS).iloc[rows]
    table = names.merge(tokens, how="cross")
    table["effect"] = found.ravel() + 0.0
    return {PER_TOKEN: table}


def _tokens(evaluator: Evaluator) -> pd.DataFrame:
    """`example`, `index` and `token`. Where a wrong answer is scored in a run of its own, also its token, `wrong`."""
    batch = evaluator.batch

    def listed(answers: Tensor, column: str) -> pd.DataFrame:
        rows = [
            (example, index, label)
            for example, answer in enumerate(answers)
            for index, label in enumerate(answer_labels(evaluator, unpadded(answer)))
        ]
        return pd.DataFrame(rows, columns=["example", "index", column])

    right = listed(batch.answers, "token")
    if batch.wrong is None or not needs_two_runs(batch, [evaluator.metric]):
        return right
    return right.merge(listed(batch.wrong, "wrong"), how="outer", sort=True).fillna("")
