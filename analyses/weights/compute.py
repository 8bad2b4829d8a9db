"""Weight analysis: QK and OV circuits, copying, composition between heads, and position embeddings."""

import time
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
import pandas as pd
import torch

from analyses.common import options
from analyses.weights.view import TokenCircuits, WeightsView
from interp.data.batch import Batch
from interp.errors import InputError, shown
from interp.flags import Flag
from interp.measure.weight_circuits import Circuits
from interp.models.config import Config
from interp.models.describe import describe
from interp.models.model import AnyModel
from interp.models.opening import open_model
from interp.models.sites import Component, Names, by_site, components, parse, sites
from interp.models.text import Codec
from interp.models.tokens import PAD
from interp.progress import progress_bar
from interp.report.about import describe_model
from interp.report.scores import Scores

if TYPE_CHECKING:
    from transformer_lens import FactoredMatrix

_WHOLE_VOCABULARY = 128
_SAMPLE = 32
_HEADS_DRAWN = 4


@options.exact_and_documented
def qk_circuit(model: AnyModel, head: str) -> "FactoredMatrix":
    """A head's attention score from each token to each other, from the weights.

    Args:
        head: A name such as `"L9H6"`.

    Returns:
        A TransformerLens `FactoredMatrix`, `[query token, key token]`. Its `.AB` multiplies it out.
    """
    from transformer_lens import FactoredMatrix

    (chosen,) = _heads(describe(model := open_model(model)), head, only_one=True)
    return FactoredMatrix(*Circuits.of(model).qk(chosen))


@options.exact_and_documented
def ov_circuit(model: AnyModel, head: str) -> "FactoredMatrix":
    """What a head does to each logit when it attends to a token, from the weights.

    Args:
        head: A name such as `"L9H6"`.

    Returns:
        A TransformerLens `FactoredMatrix`, `[token attended to, logit]`. Its `.AB` multiplies it out.
    """
    from transformer_lens import FactoredMatrix

    (chosen,) = _heads(describe(model := open_model(model)), head, only_one=True)
    return FactoredMatrix(*Circuits.of(model).ov(chosen))


@options.exact_and_documented
def weights(
    model: AnyModel,
    data: Batch | None = None,
    *,
    heads: Annotated[Names | None, Flag(metavar="NAMES")] = None,
) -> Scores:
    """Read each head's QK and OV circuits from the weights, without running the model.

    Args:
        data: Optional. Of a large vocabulary, its commonest tokens are drawn; without it, an even sample is.
        heads: The heads to draw. By default, those that copy most.

    Returns:
        `Scores` whose effect is the copying score, from -1 to 1; for a classifier, the size of the OV circuit.
        `tables["composition"]` has every pair of heads.
    """
    started = time.perf_counter()
    config = describe(model := open_model(model))
    named = None if heads is None else _heads(config, heads)
    drawn = _tokens_shown(config, data)
    circuits = Circuits.of(model)
    codec = model.codec
    writers = [head for head in components(config, "z") if head.site.stack != "enc"]
    copies = config.outputs == config.d_vocab and config.architecture != "classifier"
    effects = _effects(circuits, writers, copies)
    table = pd.DataFrame({"component": list(map(str, writers)), "effect": effects, "low": np.nan, "high": np.nan})
    pairs = _composition(circuits)
    metric = "copying" if copies else "ov_norm"
    summary = {
        "about": describe_model(model.name, circuits.config),
        "metric": metric,
        "baseline": None,
        "examples": 0,
        "executor": None,
        "seconds": time.perf_counter() - started,
    }
    leaders = named or [writers[row] for row in table.effect.nlargest(_HEADS_DRAWN).index]
    view = WeightsView(
        label=metric,
        config=config,
        circuits=[_token_circuits(circuits, head, drawn, codec) for head in leaders],
        positions=circuits.position_similarity(),
    )
    return Scores("Weights", table, None, view, summary, model.warnings, {"composition": pairs})


def _heads(config: Config, names: Names, *, only_one: bool = False) -> list[Component]:
    heads = list(parse(names, config)) if isinstance(names, Iterable) else []
    if {head.site.kind for head in heads} != {"z"} or (only_one and len(heads) > 1):
        wanted = "the name of one head" if only_one else "names of heads"
        raise InputError(f"expected {wanted}, such as {components(config, 'z')[0]}, not {shown(names)}")
    return heads


def _effects(circuits: Circuits, writers: list[Component], copies: bool) -> list[float]:
    layers = by_site(writers)
    effects = []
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
    layers = sites(circuits.config, "z")
    count = circuits.config.n_heads
    rows = []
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


def _token_circuits(circuits: Circuits, head: Component, drawn: list[int], codec: Codec) -> TokenCircuits:
    config = circuits.config
    labels = [codec.label(token) for token in drawn]
    queries, keys = circuits.qk(head)
    found = TokenCircuits(str(head), labels, (queries[drawn] @ keys[:, drawn]).cpu())
    if head.site.stack == "enc":
        return found
    values, logits = circuits.ov(head)
    effect = (values[drawn] @ logits).cpu()
    if config.outputs != config.d_vocab:
        outputs = range(min(config.outputs, _WHOLE_VOCABULARY))
        return replace(found, ov=effect[:, outputs], outputs=[codec.decode([token]) for token in outputs])
    top = effect.topk(5).indices.tolist() if len(drawn) < config.d_vocab else []
    return replace(found, ov=effect[:, drawn], outputs=labels, raised=[[codec.label(t) for t in row] for row in top])
