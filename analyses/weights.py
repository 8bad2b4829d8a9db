"""Weight analysis: QK and OV circuits, copying, composition between heads, and position embeddings."""

import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal

from analyses.cli import options

if __name__ == "__main__":  # --help and usage mistakes are answered before the slow imports
    options.weights().parse_args()

import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from analyses.cli import command
from analyses.cli.opened import OpenedModel
from interp.data.batch import Batch
from interp.errors import InputError, shown
from interp.measure.weight_circuits import Circuits
from interp.models.codec import codec_of
from interp.models.config import Config
from interp.models.describe import describe
from interp.models.lens import Model
from interp.models.sites import Component, Names, by_site, components, parse, sites
from interp.models.text import Codec
from interp.models.tokens import PAD
from interp.progress import progress_bar
from interp.report import figures
from interp.report.maps import component_maps
from interp.report.scores import Scores, by_size
from interp.report.views import Figure, Profile, Table, Text, View
from interp.report.words import listed, number

if TYPE_CHECKING:
    from transformer_lens import FactoredMatrix

__all__ = ["main", "ov_circuit", "qk_circuit", "weights"]

_WHOLE_VOCABULARY, _SAMPLE, _HEADS_DRAWN, _POSITIONS_DRAWN = 128, 32, 4, 256


def qk_circuit(model: Model, head: str) -> "FactoredMatrix":
    """The attention score `[query token, key token]`, factored; `.AB` multiplies it out."""
    from transformer_lens import FactoredMatrix

    (chosen,) = _heads(describe(model), head, only_one=True)
    return FactoredMatrix(*Circuits.of(model).qk(chosen))


def ov_circuit(model: Model, head: str) -> "FactoredMatrix":
    """The effect `[token attended to, logit]`, factored; `.AB` multiplies it out."""
    from transformer_lens import FactoredMatrix

    (chosen,) = _heads(describe(model), head, only_one=True)
    return FactoredMatrix(*Circuits.of(model).ov(chosen))


def weights(model: Model, data: Batch | None = None, *, heads: Names | None = None) -> Scores:
    """Each head's copying score, from -1 to 1, and the circuits of `heads` or of those that copy most.

    A classifier cannot copy, so its effect is the size of the OV circuit. `tables["composition"]` has every pair of
    heads. Of a large vocabulary, the commonest tokens of `data` are drawn, or else an even sample.
    """
    started, config = time.perf_counter(), describe(model)
    named, drawn = None if heads is None else _heads(config, heads), _tokens_shown(config, data)
    circuits, codec = Circuits.of(model), codec_of(model)
    writers = [head for head in components(config, "z") if head.site.stack != "enc"]
    copies = config.outputs == config.d_vocab and config.architecture != "classifier"
    effects = _effects(circuits, writers, copies)
    table = pd.DataFrame({"component": list(map(str, writers)), "effect": effects, "low": np.nan, "high": np.nan})
    pairs, metric = _composition(circuits), "copying" if copies else "ov_norm"
    summary = {
        "metric": metric,
        "baseline": None,
        "examples": 0,
        "executor": None,
        "seconds": time.perf_counter() - started,
    }

    views: list[View] = [
        Text(_ASSUMPTION),
        *component_maps("Copying" if copies else "Size of the OV circuit", table, metric),
    ]
    for head in named or [writers[row] for row in table.effect.nlargest(_HEADS_DRAWN).index]:
        views += _circuit_views(circuits, head, drawn, codec)
    views.append(Table("Heads", by_size(table)[["component", "effect"]].rename(columns={"effect": metric})))
    if len(pairs):
        caption = f"Heads with unrelated weights score about {number(config.d_model**-0.5, 2)}."
        views.append(Table("Strongest composition", pairs.nlargest(30, "score"), caption))
    views += position_similarity(circuits)
    finding, tables = _finding(table, pairs, copies), {"composition": pairs}
    return Scores("Weights", finding, views, (), summary, tables, table, profile=Profile(metric, table))


_ASSUMPTION = (
    "No example is run, so there are no intervals. Each token's embedding is put through the head's own norm, without "
    "its position or any earlier layer's work; past the first layer, that is only one of the paths into a head."
)


def position_similarity(circuits: Circuits) -> list[Figure]:
    views = []
    for name, title in (
        ("encoder_pos_embed.W_pos", "Encoder position embeddings"),
        ("pos_embed.W_pos", "Position embeddings"),
    ):
        if name in circuits.state:
            unit = functional.normalize(circuits.state[name][:_POSITIONS_DRAWN], dim=1).cpu()
            places, total = range(len(unit)), len(circuits.state[name])
            caption = f"The first {len(unit)} of {total:,} positions." if total > len(unit) else ""
            axes = {
                "x_title": "position",
                "y_title": "position",
                "value_title": "cosine similarity",
                "caption": caption,
            }
            views.append(figures.heatmap(title, unit @ unit.T, x=places, y=places, limit=1, signed=True, **axes))
    return views


def _heads(config: Config, names: Names, *, only_one: bool = False) -> list[Component]:
    heads = list(parse(names, config)) if isinstance(names, Iterable) else []
    if {head.site.kind for head in heads} != {"z"} or (only_one and len(heads) > 1):
        wanted = "the name of one head" if only_one else "names of heads"
        raise InputError(f"expected {wanted}, such as {components(config, 'z')[0]}, not {shown(names)}")
    return heads


def _effects(circuits: Circuits, writers: list[Component], copies: bool) -> list[float]:
    layers, effects = by_site(writers), []
    with progress_bar("Copying" if copies else "OV circuits", len(layers)) as advance:
        for site, heads in layers.items():
            if copies:
                effects += circuits.copying(site).tolist()
            else:
                effects += [float(torch.matmul(*circuits.ov(Component(site, head))).norm()) for head in heads or ()]
            advance(1)
    return effects


def _composition(circuits: Circuits) -> pd.DataFrame:
    """Every head's output into each later head's queries, keys and values."""
    layers, count, rows = sites(circuits.config, "z"), circuits.config.n_heads, []
    kinds: tuple[Literal["q", "k", "v"], ...] = ("q", "k", "v")
    inputs = {(to, kind): [site for site in layers if site.feeds(to.at(kind))] for to in layers for kind in kinds}
    with progress_bar("Composition", sum(map(len, inputs.values()))) as advance:
        for (receiver, kind), senders in inputs.items():
            if senders:
                scores = circuits.composition(senders, receiver, kind).tolist()
                sources = [str(Component(site, head)) for site in senders for head in range(count)]
                targets = [str(Component(receiver, head)) for head in range(count)]
                rows += [
                    (a, b, kind, value)
                    for a, row in zip(sources, scores, strict=True)
                    for b, value in zip(targets, row, strict=True)
                ]
                advance(len(senders))
    return pd.DataFrame(rows, columns=["sender", "receiver", "into", "score"])


def _tokens_shown(config: Config, data: Batch | None) -> list[int]:
    if data is not None and not (isinstance(data, Batch) and len(data)):
        raise InputError(
            f"expected a Batch of examples whose tokens to draw, not {shown(data)}; use read_prompts or "
            'Batch.from_tokens, and to choose heads, heads="L0H0"'
        )
    if data is not None and (largest := int(data.inputs.max())) >= config.d_vocab:
        raise InputError(f"the examples hold token {largest}, but this model's ids end at {config.d_vocab - 1}")
    if config.d_vocab <= _WHOLE_VOCABULARY:
        return list(range(config.d_vocab))
    if data is None:
        return np.linspace(0, config.d_vocab, _SAMPLE + 2, dtype=int)[1:-1].tolist()
    tokens, counts = data.inputs[data.inputs != PAD].unique(return_counts=True)
    return tokens[counts.argsort(descending=True, stable=True)[:_SAMPLE]].tolist()


def _circuit_views(circuits: Circuits, head: Component, drawn: list[int], codec: Codec) -> list[View]:
    config, labels = circuits.config, figures.token_labels([codec.label(token) for token in drawn])
    part = "" if len(drawn) == config.d_vocab else f" {len(drawn)} of {config.d_vocab:,} tokens."
    queries, keys = circuits.qk(head)
    scores = (queries[drawn] @ keys[:, drawn]).cpu()
    caption = "Each row is centred, since softmax ignores a constant." + part
    axes = {"x_title": "key", "y_title": "query", "value_title": "attention score", "caption": caption}
    views: list[View] = [
        figures.heatmap(
            f"QK circuit of {head}",
            scores - scores.mean(1, keepdim=True),
            x=labels,
            y=labels,
            limit=None,
            signed=True,
            **axes,
        )
    ]
    if head.site.stack == "enc":
        return views
    values, logits = circuits.ov(head)
    effect = (values[drawn] @ logits).cpu()
    outputs = drawn if config.outputs == config.d_vocab else list(range(min(config.outputs, _WHOLE_VOCABULARY)))
    names = labels if outputs is drawn else [codec.decode([token]) for token in outputs]
    axes = {
        "x_title": "output",
        "y_title": "token attended to",
        "value_title": "effect on the logit",
        "caption": part.strip(),
    }
    views.append(
        figures.heatmap(f"OV circuit of {head}", effect[:, outputs], x=names, y=labels, limit=None, signed=True, **axes)
    )
    if part and outputs is drawn:
        raised = [[codec.label(token) for token in row] for row in effect.topk(5).indices.tolist()]
        frame = pd.DataFrame({"attended to": [[codec.label(token)] for token in drawn], "raises most": raised})
        views.append(Table(f"What {head} writes", frame, "Out of the whole vocabulary."))
    return views


def _finding(table: pd.DataFrame, pairs: pd.DataFrame, copies: bool) -> str:
    leaders = listed(f"{row.component} ({number(row.effect, 3)})" for row in table.nlargest(3, "effect").itertuples())
    sentence = (
        f"By their weights, the {'highest copying scores' if copies else 'largest OV circuits'} are those of {leaders}."
    )
    if not len(pairs):
        return sentence
    best = pairs.loc[pairs.score.idxmax()]
    return (
        f"{sentence} The strongest composition is from {best.sender} into the {best.into} of {best.receiver} "
        f"({number(best.score, 2)})."
    )


def _command(opened: OpenedModel, given: Namespace) -> dict[str, Scores]:
    return {"scores": weights(opened.model, opened.data() if given.data else None, heads=given.heads)}


def main(argv: Sequence[str] | None = None) -> int:
    return command.run("weights", argv)


if __name__ == "__main__":
    sys.exit(main())
