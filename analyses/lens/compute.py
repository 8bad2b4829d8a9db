"""The logit lens: what the model would answer after each layer."""

from dataclasses import replace

import numpy as np
import pandas as pd

from analyses.common import options
from analyses.common.evaluator import Evaluator
from analyses.common.evidence import token_table
from analyses.lens.view import LensView
from interp.data.texts import Prompts, as_batch
from interp.measure.lens import depths, lens_scores, prompt_lens
from interp.measure.own_answers import with_own_answers
from interp.models.model import AnyModel
from interp.models.opening import open_model
from interp.report.left_out import evidence
from interp.report.scores import Scores
from interp.results.effects import Effects

_POSITIONS_DRAWN = 64
"""Of the first of several examples: its last ones."""


@options.exact_and_documented
def lens(
    model: AnyModel,
    data: Prompts,
    *,
    bos: bool = True,
    metric: options.Metric = None,
    seed: options.Seed = 0,
    executor: options.Executor = "auto",
) -> Scores:
    """The logit lens: the residual stream after each layer, put through the final norm afresh and unembedded.

    Args:
        data: Examples, a text, or a list of texts. Where there is no answer, it is the model's own next token.
        bos: Whether a text gets the model's BOS token.

    Returns:
        `Scores` with a row for `embed` and for each layer's `resid_post`. The effect is the metric there, and `top`
        names the layers that raise it most. Of `tables`, `ranks` has the share of examples whose whole answer is on
        top at each depth, `examples` the depth from which each one's is, and `first-example` the lens by position.
    """
    model = open_model(model)
    batch = as_batch(data, model, bos=bos)
    own_answers = not batch.answered
    if own_answers:
        batch = with_own_answers(model, batch, 1, executor)
        metric = metric or "logprob"  # a task's usual one is accuracy, which would end at 1 whatever the model does
    evaluator = Evaluator.of(model, batch, metric, executor, seed)
    names = [str(depth) for depth in depths(evaluator.config)]
    values, _, ranks = lens_scores(evaluator.backend, evaluator.batch, evaluator.metric)
    effects = replace(evaluator.effects(names, values), of_share=evaluator.metric.is_share_right)
    summary = evaluator.summary(values[-1])
    tables = {}
    on_top = None
    if not batch.scale:  # there, many answers are right, and the rank of one says nothing
        on_top = replace(evaluator.effects(names, ranks == 1), of_share=True)
        tables["ranks"] = _rank_table(on_top, ranks.numpy())
        tables["examples"] = _example_table(on_top, ranks.numpy())
        tables["first-example"] = _first_example(evaluator)
    first = evaluator.batch[0]
    view = LensView(
        label=f"{evaluator.metric.name} in the logit lens",
        tokens=token_table(evaluator),
        extremes_title="",
        sign=evaluator.metric.sign,
        on_top=on_top,
        ranks_of_first=ranks[:, 0].long().tolist(),
        read=first.labels(first.feed(evaluator.config).tokens[0]),
        own_answers=own_answers,
    )
    warnings = [*batch.warnings, *model.warnings] if own_answers else evaluator.warnings(values[-1])
    gains = evaluator.metric.sign * np.diff(effects.mean)
    ranked = [names[1 + layer] for layer in np.argsort(-gains, kind="stable")]
    table = effects.means().assign(layers_applied=range(len(names)))
    return Scores("Logit lens", table, effects, view, summary, warnings, tables, ranked)


def _rank_table(on_top: Effects, ranks: np.ndarray) -> pd.DataFrame:
    return on_top.table.rename(columns={"effect": "share_on_top"}).assign(median_rank=np.median(ranks, 1))


def _example_table(on_top: Effects, ranks: np.ndarray) -> pd.DataFrame:
    """`on_top_from` is the depth from which the answer stays on top, and is empty if it does not end there."""
    depths_on_top = np.cumprod(ranks[::-1] == 1, axis=0).sum(0)
    names = on_top.rows.component.tolist()
    table = on_top.examples[["clean", "answer"]].reset_index(drop=True)
    table.insert(0, "row", on_top.row_numbers)
    return table.assign(
        on_top_from=[names[-count] if count else "" for count in depths_on_top], final_rank=ranks[-1].astype(int)
    )


@evidence("the first example's lens")
def _first_example(evaluator: Evaluator) -> pd.DataFrame:
    positions = range(evaluator.batch[0].feed(evaluator.config).tokens.shape[1])
    if evaluator.numbers.any() and evaluator.config.generates:
        positions = positions[-_POSITIONS_DRAWN:]
    return prompt_lens(evaluator.backend, evaluator.batch, positions)
