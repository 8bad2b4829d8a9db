"""Attention patterns, for each example and averaged, and scores for what each head attends to."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Protocol, runtime_checkable

import pandas as pd
import torch
from torch import Tensor

from analyses.attention.head_scores import MEANINGS, Spans, head_scores, repeats_tokens
from analyses.attention.panels import NO_PATTERNS, alignment_panels, pattern_panels
from analyses.attention.view import AttentionView
from analyses.common import options
from analyses.common.attention_panels import expect_panels, weights_per_head
from analyses.common.evaluator import Evaluator
from analyses.common.evidence import answer_labels, questions, token_table
from interp import errors
from interp.backends.backend import Choice
from interp.backends.choice import choose_backend
from interp.data.batch import Batch
from interp.data.texts import Prompts, as_batch
from interp.edits.checks import check_positions
from interp.edits.positions import Positions, as_indices
from interp.errors import InputError, require_choice, whole_number
from interp.flags import Flag, at_least
from interp.measure.generation import generate
from interp.measure.patterns import HeadPatterns, axis_tokens, patterns
from interp.measure.sweep import sweep
from interp.models.feed import GENERATED
from interp.models.model import AnyModel, Model
from interp.models.opening import open_model
from interp.models.sites import Component, Names
from interp.models.text import TokenizerCodec
from interp.models.tokens import PAD, joined, lengths, unpadded
from interp.report.patterns import heads_named
from interp.report.scores import Scores
from interp.results.effects import Effects

_GENERATED = 12
_MEAN_WEIGHTS = 32_000_000
"""The most in all the heads' mean patterns, which are held until the scores say which heads to draw."""
TokenClasses = Mapping[str, Sequence[str | int]]


@runtime_checkable
class _Task(Protocol):
    """The codec of a model that was trained on a task."""

    def answer_limits(self, batch: Batch) -> Tensor: ...


@options.exact_and_documented
def attention(
    model: AnyModel,
    data: Prompts,
    *,
    heads: Annotated[Names | None, Flag(metavar="NAMES")] = None,
    tokens: Annotated[
        TokenClasses | None,
        Flag("Also score attention to this class of tokens.", metavar="NAME=A,B", action="append"),
    ] = None,
    keys: Annotated[Positions, Flag(name="--to", metavar="POSITION", nargs="+")] = None,
    queries: Annotated[Positions, Flag(name="--from", metavar="POSITION", nargs="+")] = None,
    score: Annotated[str | None, Flag()] = None,
    max_tokens: Annotated[int | None, Flag(metavar="N", type=at_least(0))] = None,
    bos: bool = True,
    metric: options.Metric = None,
    seed: options.Seed = 0,
    executor: options.Executor = "auto",
) -> Scores:
    """Draw attention patterns, and score what each head attends to.

    Args:
        data: Examples, or text, which the model first continues.
        heads: Names. By default, every head.
        tokens: Classes of tokens to score attention to, as in `{"names": ["Mary", "John"]}`.
        keys: Positions to score attention to, each by itself, such as a column `"evidence"` that quotes the prompt.
        queries: The positions whose attention to the keys is scored. By default, each that predicts an answer's token.
        score: Which score is the `effect`: `"previous"`, `"duplicate"`, `"induction"`, `"diagonal"`, `"entropy"`, a
            key or a class. By default it is the first key or class, else induction where the prompts repeat tokens more
            often than chance would, else previous.
        max_tokens: How far to continue a text. With 0, it is shown as it is.
        bos: Whether a text gets the model's BOS token.

    Returns:
        `Scores` with a row for each head, and a column for each score in `to_frame()`.
    """
    if max_tokens is not None:
        max_tokens = whole_number("max_tokens", max_tokens, 0)
    if not isinstance(tokens, Mapping | None):
        raise InputError(f'tokens must name classes, as in {{"names": ["Mary", "John"]}}, not {errors.shown(tokens)}')
    model = open_model(model)
    batch = as_batch(data, model, bos=bos)
    if isinstance(data, Batch) or max_tokens == 0 or (batch.answered and not isinstance(batch.codec, _Task)):
        data = batch
    else:
        batch = _continued(model, batch, max_tokens, executor)
    if not batch.answered:
        metric = metric or "kl"  # the one that needs no answer
    evaluator = Evaluator.of(model, batch, metric if batch is data else "logprob", executor, seed)
    chosen = evaluator.select(heads, "z")
    classes = _classes(batch, tokens or {})
    spans = _spans(evaluator, chosen, keys, queries)
    _check_names([*classes, *spans.keys], score)
    shown = batch if batch is data else _with_last_token_fed(evaluator)
    every, common, averages = _measure(replace(evaluator, batch=shown), chosen, classes, spans)
    long = every.table
    wide = long.pivot(index="component", columns="score", values="effect").rename_axis(columns=None)
    wide = wide.reindex(list(map(str, chosen)))[long.score.unique()]
    of_repeats = ["induction", "duplicate"] if repeats_tokens(batch, evaluator.config, batch is data) else []
    usual = [] if spans.keys else [*of_repeats, "previous"]
    telling = [name for name in [*spans.keys, *(tokens or {}), *usual] if name in wide]
    score = score or next(iter([*spans.keys, *telling, "diagonal"]))
    effects = _one_score(evaluator, every, chosen, score)
    table = _table(long, wide, score, list(effects.table.component))
    clean = sweep(evaluator.backend, batch, [], [evaluator.metric]).clean[0]
    summary = evaluator.summary(clean, score=score)
    if spans.keys:
        summary |= {"keys": list(spans.keys), "queries": spans.queries}
    if not batch.answered:
        summary |= {"metric": None, "baseline": None}
    generated = None
    if batch is not data:
        generated = _generated(evaluator)
        summary["generated"] = generated.output.tolist()
    of_interest = wide.filter(list(spans.keys)) if score in spans.keys else wide.drop(columns=["entropy", "diagonal"])
    best = of_interest.rank(ascending=False).min(axis=1).to_numpy()
    ranked = [chosen[index] for index in best.argsort(kind="stable")]
    view = AttentionView(
        label=f"{score} score",
        tokens=token_table(evaluator) if batch is data else None,
        extremes_title="Examples on which {} scores highest and lowest",
        wide=wide,
        every=every,
        telling=telling,
        generated=generated,
        alignments=[] if batch is data else alignment_panels(evaluator, chosen),
        patterns=NO_PATTERNS,
    )
    named = heads_named(Scores("Attention", table, effects, view, summary).finding)
    view = replace(view, patterns=pattern_panels(replace(evaluator, batch=shown), ranked, named, common, averages))
    warnings = evaluator.warnings(clean) if batch is data and batch.answered else [*batch.warnings, *model.warnings]
    return Scores("Attention", table, effects, view, summary, warnings, {"head-scores": long})


def _classes(batch: Batch, tokens: Mapping[str, Sequence[str | int]]) -> dict[str, Sequence[int]]:
    """The examples' own classes of tokens, and the user's."""
    return {**batch.classes, **{name: _token_ids(batch, name, members) for name, members in tokens.items()}}


def _spans(evaluator: Evaluator, heads: list[Component], keys: Positions, queries: Positions) -> Spans:
    key_indices = as_indices(keys, "keys")
    query_indices = as_indices(queries, "queries")
    if key_indices is None:
        if query_indices is not None:
            raise InputError("the queries say whose attention to the keys is scored, so name the keys too")
        return Spans({}, None)
    reads_output = not all(head.site.on_source for head in heads)
    if query_indices is None and evaluator.config.generates and reads_output:
        query_indices = (GENERATED,)
    feed = evaluator.batch.feed(evaluator.config)
    check_positions(feed, {head.site.keys_on_source for head in heads}, key_indices, "key position")
    check_positions(feed, {head.site.on_source for head in heads}, query_indices)
    return Spans({key if isinstance(key, str) else f"position {key}": key for key in key_indices}, query_indices)


def _check_names(own: list[str], score: str | None) -> None:
    """Each score is a column of the table. The one that is chosen must be among the user's `own`, or one of ours."""
    for name in own:
        if name in (*MEANINGS, "component", "effect", "low", "high") or own.count(name) > 1:
            raise InputError(f"a class of tokens or a key cannot be called {name!r}, since another column is")
    if score:
        require_choice("score", score, [*MEANINGS, *own])


def _one_score(evaluator: Evaluator, every: Effects, heads: list[Component], score: str) -> Effects:
    """A row for each head, with NaN for one that the score does not apply to."""
    is_own = (every.table.score == score).to_numpy()
    if not is_own.any():
        raise InputError(f"the score {score} applies to no token of these examples")
    scored = pd.DataFrame(every.values[is_own], index=every.table.component[is_own])
    names = [str(head) for head in _by_stack(heads)]
    return evaluator.effects(names, torch.tensor(scored.reindex(names).to_numpy()))


def _table(long: pd.DataFrame, wide: pd.DataFrame, score: str, heads: list[str]) -> pd.DataFrame:
    """The chosen score with its interval, and then a column for each score."""
    own = long[long.score == score].drop(columns=["score", "examples"], errors="ignore")
    table = pd.DataFrame({"component": heads}).merge(own, on="component", how="left")
    return table.join(wide, on="component")


def _by_stack(heads: list[Component]) -> list[Component]:
    stacks = list(dict.fromkeys(head.site.stack for head in heads))
    return sorted(heads, key=lambda head: stacks.index(head.site.stack))


def _generated(evaluator: Evaluator) -> pd.DataFrame:
    batch = evaluator.batch
    answers = [unpadded(row) for row in batch.answers]
    outputs = [batch.codec.decode(answer) for answer in answers]
    labels = [answer_labels(evaluator, answer) for answer in answers]
    return pd.DataFrame({"input": questions(batch), "output": outputs, "tokens": labels})


@options.exact_and_documented
def attention_patterns(
    model: AnyModel, data: Prompts, *, heads: Names | None = None, executor: options.Executor = "auto"
) -> dict[str, Tensor]:
    """Attention patterns as tensors.

    Args:
        data: Examples, a text, or a list of texts.
        heads: Names. By default, every head.

    Returns:
        For each head's name, a tensor `[example, query, key]`, with zeros after the end of a shorter example.
    """
    model = open_model(model)
    evaluator = Evaluator.of(model, as_batch(data, model), "kl", executor, 0)  # the metric that needs no answer
    data = evaluator.batch
    chosen = evaluator.select(heads, "z")
    found = {}
    for head in chosen:
        found[head] = torch.zeros(
            len(data), *(side.shape[1] for side in axis_tokens(evaluator.backend, data, head.site))
        )
    for some in patterns(evaluator.backend, data, chosen):
        for head, values in some.by_head():
            pattern = values * some.feed.mask(head.site.stack == "enc")[..., None]
            found[head][some.rows, : pattern.shape[1], : pattern.shape[2]] = pattern.cpu()
    return {str(head): pattern for head, pattern in found.items()}


def _continued(model: Model, batch: Batch, max_tokens: int | None, executor: Choice) -> Batch:
    limit: int | Tensor = 5 * _GENERATED if model.config.has_encoder else _GENERATED
    if isinstance(batch.codec, _Task):
        limit = batch.codec.answer_limits(batch)
    written = generate(choose_backend(model, batch, executor), batch, max_tokens or limit)
    return replace(batch, answers=written, other_answers=())


def _with_last_token_fed(evaluator: Evaluator) -> Batch:
    """An answer's last token is never read. A language model's continuation should be seen whole, so add one more."""
    batch = evaluator.batch
    if not (evaluator.config.pads_freely and isinstance(batch.codec, TokenizerCodec)):
        return batch
    full = lengths(batch.prompts) + lengths(batch.answers) > evaluator.config.n_ctx
    return replace(batch, answers=joined(batch.answers, torch.where(full, PAD, 0)[:, None]))


def _token_ids(batch: Batch, name: str, members: Sequence[str | int]) -> list[int]:
    """Text stands for every token of the examples that reads so, with or without a space before it."""
    present = {
        token: batch.codec.label(token)
        for rows in (batch.inputs, batch.prompts, batch.answers)
        for token in rows.unique().tolist()
        if token != PAD
    }
    wanted = set(members) if isinstance(members, Iterable) and not isinstance(members, str) else {members}
    ids = [token for token, label in present.items() if {token, label, label.strip(" ")} & wanted]
    if not ids:
        raise InputError(f"the examples hold no token of the class {name!r}; each member must be one whole token")
    return ids


def _measure(
    evaluator: Evaluator, heads: list[Component], classes: Mapping[str, Sequence[int]], spans: Spans
) -> tuple[Effects, Tensor, dict[Component, Tensor]]:
    """A row for each head and score; and the rows of the commonest length, with their mean patterns if those fit."""
    batch = evaluator.batch
    sums: dict[tuple[str, Component], Tensor] = {}
    shape = torch.stack([lengths(batch.inputs), lengths(batch.prompts) + lengths(batch.answers)], 1).unique(
        dim=0, return_inverse=True
    )[1]
    common = shape == shape.mode().values
    averaged = common.sum() > 1 and len(heads) * weights_per_head(batch[common]) <= _MEAN_WEIGHTS
    averages: dict[Component, Tensor] = {}
    expect_panels(evaluator.backend, batch)
    for some in patterns(evaluator.backend, batch, heads, in_blocks=True):
        for name, found in head_scores(some, evaluator.config.causal, classes, spans).items():
            for head, own in zip(some.heads, found.unbind(1), strict=True):
                sums.setdefault((name, head), torch.zeros(2, len(batch)))[:, some.rows] += own
        if averaged and common[some.rows].any():
            _add_to_averages(evaluator, averages, some, common)
    values = {key: total / count for key, (total, count) in sums.items()}  # NaN where no query counts
    scored = {
        (str(head), name): found
        for name in [*MEANINGS, *classes, *spans.keys]
        for head in _by_stack(heads)
        if not (found := values[name, head]).isnan().all()
    }
    effects = evaluator.effects(
        pd.DataFrame(list(scored), columns=["component", "score"]), torch.stack([*scored.values()])
    )
    return effects, common.nonzero()[:, 0], averages


def _add_to_averages(
    evaluator: Evaluator, averages: dict[Component, Tensor], some: HeadPatterns, common: Tensor
) -> None:
    counted = common[some.rows]
    example = evaluator.batch[some.rows[counted][:1]]
    queries, keys = (side.shape[1] for side in axis_tokens(evaluator.backend, example, some.heads[0].site))
    shares = some.values[counted.to(some.values.device), :, :, :keys].sum(0) / int(common.sum())
    for head, share in zip(some.heads, shares.unbind(1), strict=True):
        if head not in averages:
            averages[head] = share.new_zeros(queries, keys)
        block = averages[head][some.queries]
        block += share[: len(block)]
