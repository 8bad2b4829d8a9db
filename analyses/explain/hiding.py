"""What the answer loses when no other token may attend to a piece of the prompt. Each piece is measured exactly."""

from dataclasses import dataclass

import pandas as pd

from analyses.common.evaluator import Evaluator
from analyses.common.token_effects import token_drops
from analyses.explain.question import Question
from interp.edits.edit import BoundEdit
from interp.edits.operations import Knockout
from interp.errors import InputError
from interp.measure.sweep import Trial, sweep
from interp.models.sites import components
from interp.results.result import PER_TOKEN


@dataclass(frozen=True, eq=False)
class Hidden:
    table: pd.DataFrame
    """The pieces that can be hidden, each with its `effect`."""
    per_token: pd.DataFrame | None
    """What each token of a longer answer loses."""


def hide_each(evaluator: Evaluator, question: Question, pieces: pd.DataFrame) -> Hidden:
    if not components(evaluator.config, "pattern"):
        raise InputError("this model has no attention to cut")
    pieces = _within_reach(evaluator, question, pieces)
    if pieces.empty:
        raise InputError("the prompt has no token between its first, which is never hidden, and its last")
    trials = [_cut(evaluator, piece.position, piece.stop) for piece in pieces.itertuples()]
    by_token = len(question.answer_labels) > 1
    measured = sweep(evaluator.backend, evaluator.batch, trials, [evaluator.metric], title="Hiding", by_token=by_token)
    effects = evaluator.drops(pieces[["component", "position"]], measured.clean[0], measured.edited[0])
    table = effects.means().join(pieces.drop(columns=["component", "position"]))
    return Hidden(table, token_drops(evaluator, effects, measured.tokens).get(PER_TOKEN))


def _within_reach(evaluator: Evaluator, question: Question, pieces: pd.DataFrame) -> pd.DataFrame:
    """Position 0 is spared where attention rests on it. A piece that ends a decoder's prompt is hidden from its last
    token, which predicts the answer; that token alone can be hidden only from those of a longer answer."""
    pieces = pieces.assign(position=pieces.position.clip(lower=question.first_position))
    if evaluator.config.pads_freely:
        last = len(question.inputs) - 1
        ends_prompt = (pieces.stop > last) & ((pieces.position < last) | (len(question.answer_labels) == 1))
        pieces = pieces.assign(stop=pieces.stop.mask(ends_prompt, last))
    return pieces[pieces.position < pieces.stop].reset_index(drop=True)


def _cut(evaluator: Evaluator, start: int, stop: int) -> Trial:
    """In every head. The piece's own tokens still attend to each other."""
    config = evaluator.config
    batch = evaluator.batch
    cut = Knockout(range(start, stop))
    patterns = components(config, "pattern")
    length = batch.inputs.shape[1]
    if config.pads_freely:
        length += max(answers.shape[1] for answers in (batch.answers, batch.wrong) if answers is not None) - 1
    others = tuple(place for place in range(length) if place >= stop or (place < start and not config.pads_freely))
    within_input = tuple(part for part in patterns if part.site.stack in ("", "enc"))
    across = tuple(part for part in patterns if part.site.stack == "cross")
    edits = [BoundEdit(within_input, cut, others)] if others else []
    return [*edits, BoundEdit(across, cut)] if across else edits
