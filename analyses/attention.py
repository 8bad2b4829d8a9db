"""Attention patterns, for each example and averaged, and scores for what each head attends to."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from analyses.cli import options

if __name__ == "__main__":  # --help and usage mistakes are answered before the slow imports
    options.attention().parse_args()

import pandas as pd
import torch
from torch import Tensor

from analyses.cli import command
from analyses.cli.opened import OpenedModel
from analyses.evaluator import Evaluator
from analyses.head_scores import MEANINGS, head_scores
from interp import errors
from interp.backends.backend import Choice, choose_backend
from interp.data.batch import Batch
from interp.data.binding import for_model
from interp.data.ids import padded
from interp.data.prompts import encode_prompt
from interp.errors import InputError, require_choice, whole_number
from interp.measure.generation import generate
from interp.measure.metrics import MetricSpec
from interp.measure.patterns import axis_tokens, clearest_alignment, patterns
from interp.measure.sweep import sweep
from interp.models.codec import codec_of
from interp.models.describe import describe
from interp.models.lens import Model
from interp.models.sites import Component, Names, Site
from interp.models.text import TokenizerCodec, with_options
from interp.models.tokens import PAD, joined, lengths, unpadded
from interp.report.maps import STACK_NAMES, component_maps
from interp.report.panels import PAGE_WEIGHTS, alignment_figure, example_panels, panel, weights_per_head
from interp.report.scores import Scores
from interp.report.views import Attention, Panel, Table, View
from interp.report.words import counted, listed, number
from tasks.task import Task

__all__ = ["attention", "attention_patterns", "main"]

_EXAMPLES_DRAWN, _GENERATED = 4, 12
TokenClasses = Mapping[str, Sequence[str | int]]


def attention(
    model: Model,
    data: Batch | str | Sequence[str],
    *,
    heads: Names | None = None,
    tokens: TokenClasses | None = None,
    score: str | None = None,
    max_tokens: int | None = None,
    bos: bool = True,
    metric: MetricSpec = None,
    seed: int = 0,
    executor: Choice = "auto",
) -> Scores:
    """Draw attention and score each head: `previous`, `duplicate`, `induction`, `diagonal`, `entropy`.

    `data` is examples, or text, which the model first continues by up to `max_tokens`. `tokens` adds a score for each
    class, as in `{"names": ["Mary", "John"]}`. `to_frame()` has a column for each score; `effect` is the one named by
    `score`, by default the first class in `tokens`, else `induction` where tokens repeat, else `previous`.
    """
    if max_tokens is not None:
        max_tokens = whole_number("max_tokens", max_tokens, 1)
    if not isinstance(tokens, Mapping | None):
        raise InputError(f'tokens must name classes, as in {{"names": ["Mary", "John"]}}, not {errors.shown(tokens)}')
    data = for_model(data, model) if isinstance(data, Batch) else data
    batch = data if isinstance(data, Batch) else _continued(model, data, max_tokens, bos, executor)
    evaluator = Evaluator.of(model, batch, metric if batch is data else "logprob", executor, seed)
    chosen = evaluator.select(heads, "z")
    classes = {**batch.classes, **{name: _token_ids(batch, name, members) for name, members in (tokens or {}).items()}}
    if taken := classes.keys() & {*MEANINGS, "component", "effect", "low", "high"}:
        raise InputError(f"a class of tokens cannot be called {taken.pop()!r}")
    if score:
        require_choice("score", score, [*MEANINGS, *classes])
    shown = batch if batch is data else _with_last_token_fed(evaluator)
    long, common, averages = _measure(replace(evaluator, batch=shown), chosen, classes)
    wide = long.pivot(index="component", columns="score", values="effect").reindex(list(map(str, chosen)))[
        long.score.unique()
    ]
    score = score or next(name for name in [*(tokens or {}), "induction", "previous", "diagonal"] if name in wide)
    if score not in wide:
        raise InputError(f"the score {score} applies to no token of these examples")
    table = (
        long[long.score == score]
        .drop(columns="score")
        .join(wide.rename_axis(columns=None), on="component")
        .reset_index(drop=True)
    )
    clean = sweep(evaluator.backend, batch, [], [evaluator.metric]).clean[0]
    summary = evaluator.summary(clean, score=score)

    views: list[View] = []
    if batch is not data:
        outputs = [batch.codec.decode(unpadded(row)) for row in batch.answers]
        made = [evaluator.answer_labels(unpadded(row)) for row in batch.answers]
        views.append(
            Table("Generated", pd.DataFrame({"input": evaluator.inputs(batch), "output": outputs, "tokens": made}))
        )
        views += _alignments(evaluator, chosen)
        summary["generated"] = outputs
    ranked = (
        wide.drop(columns=["entropy", "diagonal"]).rank(ascending=False).min(axis=1).to_numpy().argsort(kind="stable")
    )
    views.append(_patterns_view(replace(evaluator, batch=shown), [chosen[index] for index in ranked], common, averages))
    for name, rows in long.groupby("score", sort=False):
        views += component_maps(str(name), rows, "nats" if name == "entropy" else "attention", signed=False)
    meanings = "; ".join(f"{name}: {MEANINGS.get(name, 'attention to this class of tokens')}" for name in wide)
    views.append(
        Table(
            "Head scores",
            wide.sort_values(score, ascending=False).rename_axis(columns=None).reset_index(),
            meanings + ".",
        )
    )
    if batch is data:
        views.append(evaluator.token_table())
    warnings = evaluator.warnings(clean) if batch is data else batch.warnings
    return Scores(
        "Attention",
        _finding(wide, score, summary.get("generated")),
        views,
        warnings,
        summary,
        {"head-scores": long},
        table,
        profile=evaluator.profile(table, f"{score} score", panels=False),
    )


def attention_patterns(
    model: Model, data: Batch, *, heads: Names | None = None, executor: Choice = "auto"
) -> dict[str, Tensor]:
    """Each head's patterns as a tensor `[example, query, key]`, zero where a row is shorter than the longest."""
    evaluator = Evaluator.of(model, data, None, executor, 0)
    data, chosen, found = evaluator.batch, evaluator.select(heads, "z"), {}
    for head in chosen:
        found[head] = torch.zeros(
            len(data), *(side.shape[1] for side in axis_tokens(evaluator.backend, data, head.site))
        )
    for rows, feed, recorded in patterns(evaluator.backend, data, chosen):
        for head in chosen:
            pattern = recorded[head.site][:, :, head.head] * feed.mask(head.site.stack == "enc")[..., None]
            found[head][rows, : pattern.shape[1], : pattern.shape[2]] = pattern.cpu()
    return {str(head): pattern for head, pattern in found.items()}


def _continued(model: Model, text: str | Sequence[str], max_tokens: int | None, bos: bool, executor: Choice) -> Batch:
    texts = list(text) if isinstance(text, Iterable) and not isinstance(text, str) else [text]
    if not texts or not all(isinstance(item, str) for item in texts):
        raise InputError("expected examples as a Batch, a text, or a list of texts")
    codec, config = with_options(codec_of(model), bos=bos, literal=False), describe(model)
    inputs = padded([encode_prompt(item, codec, config) for item in texts])
    batch = codec.questions(inputs.numpy()) if isinstance(codec, Task) else Batch.unanswered(inputs, codec, config)
    limit = codec.answer_limits(batch) if isinstance(codec, Task) else _GENERATED * (1 + 4 * config.has_encoder)
    return replace(batch, answers=generate(choose_backend(model, batch, executor), batch, max_tokens or limit))


def _alignments(evaluator: Evaluator, heads: list[Component]) -> list[View]:
    crossing, views = [head for head in heads if head.site.stack == "cross"], list[View]()
    for drawn in (
        example_panels(evaluator.backend, evaluator.batch[:_EXAMPLES_DRAWN], {"": crossing}) if crossing else ()
    ):
        found = dict(zip(drawn.heads, torch.from_numpy(drawn.pattern), strict=True))
        head = clearest_alignment(found)
        views.append(alignment_figure(f"Alignment, by {head}", found[head], drawn.keys, drawn.queries))
    return views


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
    evaluator: Evaluator, heads: list[Component], classes: Mapping[str, Sequence[int]]
) -> tuple[pd.DataFrame, Tensor, dict[Site, Tensor]]:
    """The scores in long form; and the rows of the commonest length, with their mean patterns."""
    batch, values = evaluator.batch, dict[tuple[str, Site], Tensor]()
    shape = torch.stack([lengths(batch.inputs), lengths(batch.prompts) + lengths(batch.answers)], 1).unique(
        dim=0, return_inverse=True
    )[1]
    common, averages = shape == shape.mode().values, dict[Site, Tensor]()
    for rows, feed, recorded in patterns(evaluator.backend, batch, heads):
        for site, pattern in recorded.items():
            for name, found in head_scores(site, pattern, feed, evaluator.config.causal, classes).items():
                values.setdefault((name, site), torch.zeros(len(found), len(batch)))[:, rows] = found
            if common.sum() > 1 and common[rows].any():
                queries, keys = (
                    side.shape[1] for side in axis_tokens(evaluator.backend, batch[rows[common[rows]][:1]], site)
                )
                averages[site] = (
                    averages.get(site, 0)
                    + pattern[common[rows].to(pattern.device), :queries, :, :keys].sum(0) / common.sum().item()
                )
    tables = []
    for name in [*MEANINGS, *classes]:
        for stack in dict.fromkeys(head.site.stack for head in heads):
            own = [head for head in heads if head.site.stack == stack]
            found = torch.stack([values[name, head.site][head.head] for head in own])
            if (applies := ~found[0].isnan()).any():
                tables.append(evaluator.effects(list(map(str, own)), found, rows=applies).assign(score=name))
    return pd.concat(tables, ignore_index=True), common.nonzero()[:, 0], averages


def _patterns_view(
    evaluator: Evaluator, ranked: list[Component], common: Tensor, averages: Mapping[Site, Tensor]
) -> Attention:
    backend, batch = evaluator.backend, evaluator.batch
    room = max(1, PAGE_WEIGHTS // weights_per_head(batch))
    count = max(1, min(_EXAMPLES_DRAWN, len(batch), room // len(ranked) - bool(averages)))
    heads = ranked[: max(1, room // (count + bool(averages)))]
    groups: dict[str, list[Component]] = {}
    for head in sorted(
        heads, key=lambda head: (["cross", "enc", "dec", ""].index(head.site.stack), head.site.layer, head.head)
    ):
        groups.setdefault(f"{STACK_NAMES.get(head.site.stack, '')} layer {head.site.layer}".strip(), []).append(head)
    panels: list[Panel] = example_panels(backend, batch[:count], groups)
    for group, members in groups.items() if averages else ():
        queries, keys = (_shared_labels(batch, side) for side in axis_tokens(backend, batch[common], members[0].site))
        panels.append(
            panel(backend, f"mean of {len(common):,} examples of one length", group, members, queries, keys, averages)
        )
    caption = f"The first {counted(count, 'example')} of {len(batch):,}." if count < len(batch) else ""
    if len(heads) < len(ranked):
        caption += (
            f" To keep the page small, {len(ranked) - len(heads)} of {len(ranked)} heads are left out: those with the "
            "lowest scores. Name heads to see others."
        )
    if evaluator.config.has_encoder:
        caption += " In cross-attention, a query is labelled with the token that it predicts."
    return Attention("Patterns", panels, caption.strip())


def _shared_labels(batch: Batch, tokens: Tensor) -> list[str]:
    """A position's token if all the examples have the same there, else its number."""
    return [
        batch.codec.label(int(column[0])) if (column == column[0]).all() else f"#{place}"
        for place, column in enumerate(tokens.T)
    ]


def _finding(wide: pd.DataFrame, score: str, generated: list[str] | None) -> str:
    leaders = listed(f"{head} ({number(value, 2)})" for head, value in wide[score].nlargest(5).items())
    others = [
        f"{name} {wide[name].idxmax()} ({number(wide[name].max(), 2)})"
        for name in wide
        if name not in (score, "entropy")
    ]
    opening = f"The model answers \u201c{generated[0]}\u201d. " if generated and len(generated) == 1 else ""
    rest = f" Highest on the others: {', '.join(others)}." if others else ""
    return f"{opening}The highest {score} scores are those of {leaders}.{rest}"


def _command(opened: OpenedModel, given: Namespace) -> dict[str, Scores]:
    if given.text and given.data:
        raise InputError("give --text or --data, not both")
    classes = {}
    for item in given.tokens:
        name, _, members = item.partition("=")
        if not name or not members:
            raise InputError(f"--tokens takes NAME=TOKEN,TOKEN, not {item!r}")
        classes[name] = [member or "," for member in members.split(",")]
    data = given.text or opened.data(pairs=given.metric == "logit_diff")
    chosen = {"heads": given.heads, "score": given.score, "max_tokens": given.max_tokens, "bos": given.bos}
    return {"scores": attention(opened.model, data, tokens=classes, **chosen, **command.shared(given))}


def main(argv: Sequence[str] | None = None) -> int:
    return command.run("attention", argv)


if __name__ == "__main__":
    sys.exit(main())
