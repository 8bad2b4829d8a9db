"""Weight analysis: QK and OV circuits, copying, composition between heads, and position embeddings."""

import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from analyses import options

if __name__ == "__main__":  # --help and usage mistakes are answered before the slow imports
    options.weights().parse_args()

import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from analyses import command
from analyses.subject import Subject
from interp.circuits import Circuits
from interp.config import Config
from interp.data import PAD, Batch
from interp.errors import InputError
from interp.lens import Model
from interp.lens.codec import codec_of
from interp.report import figures
from interp.report.maps import component_maps
from interp.report.views import Figure, Profile, Table, Text, View
from interp.report.words import listed, number
from interp.scores import Scores, by_size
from interp.sites import Component, Names, components, parse, sites
from interp.text import Codec

if TYPE_CHECKING:
    from transformer_lens import FactoredMatrix

__all__ = ["main", "ov_circuit", "qk_circuit", "weights"]

_WHOLE_VOCABULARY, _SAMPLE, _HEADS_DRAWN, _POSITIONS_DRAWN = 128, 32, 4, 256


def qk_circuit(model: Model, head: str) -> "FactoredMatrix":
    """The attention score `[query token, key token]`, factored; `.AB` multiplies it out."""
    from transformer_lens import FactoredMatrix

    circuits = Circuits.of(model)
    return FactoredMatrix(*circuits.qk(_heads(circuits.config, head, only_one=True)[0]))


def ov_circuit(model: Model, head: str) -> "FactoredMatrix":
    """The effect `[token attended to, logit]`, factored; `.AB` multiplies it out."""
    from transformer_lens import FactoredMatrix

    circuits = Circuits.of(model)
    return FactoredMatrix(*circuits.ov(_heads(circuits.config, head, only_one=True)[0]))


def weights(model: Model, data: Batch | None = None, *, heads: Names | None = None) -> Scores:
    """Each head's copying score, from -1 to 1, and the circuits of `heads` or of those that copy most.

    A classifier cannot copy, so its effect is the size of the OV circuit. `tables["composition"]` has every pair of
    heads. Of a large vocabulary, the commonest tokens of `data` are drawn, or else an even sample.
    """
    started, circuits, codec = time.perf_counter(), Circuits.of(model), codec_of(model)
    config = circuits.config
    named = None if heads is None else _heads(config, heads)
    writers = [head for head in components(config, "z") if head.site.stack != "enc"]
    copies = config.outputs == config.d_vocab and config.architecture != "classifier"
    if copies:
        effects = torch.cat([circuits.copying(site) for site in dict.fromkeys(head.site for head in writers)]).tolist()
    else:
        effects = [float(torch.matmul(*circuits.ov(head)).norm()) for head in writers]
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
    shown = _tokens_shown(config, data)
    for head in named or [writers[row] for row in table.effect.nlargest(_HEADS_DRAWN).index]:
        views += _circuit_views(circuits, head, shown, codec)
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
    heads = list(parse(names, config))
    if any(head.site.kind != "z" for head in heads) or (only_one and len(heads) > 1):
        raise InputError(
            f"expected {'one head' if only_one else 'heads'}, such as {components(config, 'z')[0]}, not {names!r}"
        )
    return heads


def _composition(circuits: Circuits) -> pd.DataFrame:
    """Every head's output into each later head's queries, keys and values."""
    layers, count, rows = sites(circuits.config, "z"), circuits.config.n_heads, []
    for receiver in layers:
        for kind in ("q", "k", "v"):
            if senders := [site for site in layers if site.feeds(receiver.at(kind))]:
                scores = circuits.composition(senders, receiver, kind).tolist()
                sources = [str(Component(site, head)) for site in senders for head in range(count)]
                targets = [str(Component(receiver, head)) for head in range(count)]
                rows += [
                    (a, b, kind, value)
                    for a, row in zip(sources, scores, strict=True)
                    for b, value in zip(targets, row, strict=True)
                ]
    return pd.DataFrame(rows, columns=["sender", "receiver", "into", "score"])


def _tokens_shown(config: Config, data: Batch | None) -> list[int]:
    if config.d_vocab <= _WHOLE_VOCABULARY:
        return list(range(config.d_vocab))
    if data is None:
        return np.linspace(0, config.d_vocab, _SAMPLE + 2, dtype=int)[1:-1].tolist()
    tokens, counts = data.inputs[data.inputs != PAD].unique(return_counts=True)
    return tokens[counts.argsort(descending=True, stable=True)[:_SAMPLE]].tolist()


def _circuit_views(circuits: Circuits, head: Component, shown: list[int], codec: Codec) -> list[View]:
    config, labels = circuits.config, figures.token_labels([codec.label(token) for token in shown])
    part = "" if len(shown) == config.d_vocab else f" {len(shown)} of {config.d_vocab:,} tokens."
    queries, keys = circuits.qk(head)
    scores = (queries[shown] @ keys[:, shown]).cpu()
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
    effect = (values[shown] @ logits).cpu()
    outputs = shown if config.outputs == config.d_vocab else list(range(min(config.outputs, _WHOLE_VOCABULARY)))
    names = labels if outputs is shown else [codec.decode([token]) for token in outputs]
    axes = {
        "x_title": "output",
        "y_title": "token attended to",
        "value_title": "effect on the logit",
        "caption": part.strip(),
    }
    views.append(
        figures.heatmap(f"OV circuit of {head}", effect[:, outputs], x=names, y=labels, limit=None, signed=True, **axes)
    )
    if part and outputs is shown:
        raised = [[codec.label(token) for token in row] for row in effect.topk(5).indices.tolist()]
        frame = pd.DataFrame({"attended to": [[codec.label(token)] for token in shown], "raises most": raised})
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


def _command(subject: Subject, given: Namespace) -> dict[str, Scores]:
    return {"scores": weights(subject.model, subject.data() if given.data else None, heads=given.heads)}


def main(argv: Sequence[str] | None = None) -> int:
    return command.run("weights", argv)


if __name__ == "__main__":
    sys.exit(main())
