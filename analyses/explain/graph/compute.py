"""Connect the neurons that matter most for one prompt, and check them by removing them together."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from analyses.common.evaluator import Evaluator
from analyses.common.evidence import answer_labels
from analyses.explain.graph import neuronpedia, view
from analyses.explain.graph.removal import removal_table
from analyses.explain.graph.result import EDGES, FILE, NODES, REMOVAL, TITLE, PromptGraph
from analyses.explain.graph.setting import ANSWER, Setting
from interp.backends.on_engine import Engine
from interp.errors import InputError, option
from interp.measure.neuron_edges import Neuron, NeuronEdges, has_logit_difference, neuron_edges
from interp.models.sites import Component, Site, output_stack, parse
from interp.models.tokens import unpadded

SUPPORTING = 40
OPPOSING = 10
"""The most neurons of each sign that a graph holds."""
_LEAST_SHARE = 0.002
"""A neuron with less than this share of the largest effect is left out."""
_ROUNDING = 1e-6


def neuron_graph(evaluator: Evaluator, neurons: pd.DataFrame, tokens: pd.DataFrame | None = None) -> PromptGraph:
    """For an evaluator with one example. An `InputError` says why a model has no graph.

    Args:
        neurons: The `component`, `position` and measured `effect` of the neurons to choose from.
        tokens: The `position` and measured `effect` of the input's tokens.
    """
    engine = _engine(evaluator)
    kept = _strongest(neurons)
    chosen = [_neuron(evaluator, name, position) for name, position in zip(kept.component, kept.position, strict=True)]
    found = neuron_edges(engine, evaluator.batch, chosen)

    supporting = [neuron for neuron, effect in zip(chosen, kept.effect, strict=True) if effect > 0]
    removal = removal_table(evaluator, supporting, chosen, found.activations)
    setting = _setting(evaluator)
    embeddings = _embedding_rows(evaluator, setting, tokens)
    targets = _target_rows(evaluator, setting, chosen, kept.effect.tolist(), found)
    edges = _edge_rows(embeddings, targets, found)
    nodes = pd.concat([embeddings[embeddings.node.isin(edges.source)], targets], ignore_index=True)
    return PromptGraph(
        TITLE,
        view.finding(removal),
        view.views(nodes, edges, removal, setting),
        tables={NODES: nodes, EDGES: edges, REMOVAL: removal},
        files={FILE: neuronpedia.to_json(nodes, edges, setting, float(removal.probability[0]))},
    )


def _engine(evaluator: Evaluator) -> Engine:
    backend = evaluator.backend
    if not isinstance(backend, Engine):
        cause = backend.reason or f"{option('executor', 'hooks')} was given"
        raise InputError(f"it needs the engine, and hooks ran: {cause}")
    if not backend.config.d_mlp:
        raise InputError("this model has no MLPs, and so no neurons")
    return backend


def _strongest(neurons: pd.DataFrame) -> pd.DataFrame:
    """The largest effect first."""
    least = max(_LEAST_SHARE * neurons.effect.abs().max(), _ROUNDING)
    supporting = neurons[neurons.effect > least].nlargest(SUPPORTING, "effect")
    opposing = neurons[neurons.effect < -least].nsmallest(OPPOSING, "effect")
    if supporting.empty and opposing.empty:
        raise InputError("no neuron that was measured changes the answer when it is removed alone")
    return pd.concat([supporting, opposing]).sort_values("effect", key=abs, ascending=False, kind="stable")


def _neuron(evaluator: Evaluator, name: str, position: int) -> Neuron:
    (part,) = parse(name, evaluator.config)
    assert part.neuron is not None
    return Neuron(part.site, part.neuron, int(position))


def _setting(evaluator: Evaluator) -> Setting:
    example, config = evaluator.batch, evaluator.config
    source = [] if example.source is None else unpadded(example.source[0])
    tokens = example.feed(config).tokens[0]
    source_labels = [] if example.source is None else example.labels(example.source[0])
    answer = unpadded(example.answers[0])
    wrong = None
    if example.wrong is not None and has_logit_difference(example):
        (wrong,) = answer_labels(evaluator, unpadded(example.wrong[0]))
    return Setting(
        model=evaluator.backend.model.name,
        prompt=example.codec.show(unpadded(example.inputs[0])),
        tokens=[*source_labels, *example.labels(tokens)],
        token_ids=[*source, *unpadded(tokens)],
        begins_with_bos=example.source is None and example.begins_with_bos,
        source_length=len(source),
        encoder_layers=config.n_encoder_layers,
        layers=config.n_layers,
        answer=answer_labels(evaluator, answer),
        answer_ids=answer,
        wrong=wrong,
        metric=evaluator.metric.name,
    )


def _embedding_rows(evaluator: Evaluator, setting: Setting, tokens: pd.DataFrame | None) -> pd.DataFrame:
    """An encoder's come first. `tokens` are those of the encoder, if there is one."""
    effects = {} if tokens is None else dict(zip(tokens.position, tokens.effect, strict=True))
    rows = []
    for column, token in enumerate(setting.tokens):
        on_source = column < setting.source_length
        position = column if on_source else column - setting.source_length
        part = Component(Site("resid_pre", 0, "enc" if on_source else output_stack(evaluator.config)), embed=True)
        is_input = on_source or not setting.source_length
        rows.append(
            {
                "node": f"{part} at {position}",
                "kind": "embedding",
                "component": str(part),
                "position": position,
                "token": token,
                "effect": effects.get(position, np.nan) if is_input else np.nan,
            }
        )
    return pd.DataFrame(rows)


def _target_rows(
    evaluator: Evaluator, setting: Setting, chosen: Sequence[Neuron], effects: Sequence[float], found: NeuronEdges
) -> pd.DataFrame:
    """The neurons, and then the answer."""
    rows = []
    for neuron, effect in zip(chosen, effects, strict=True):
        name = str(Component(neuron.site, neuron=neuron.index))
        rows.append(
            {
                "node": f"{name} at {neuron.position}",
                "kind": "neuron",
                "component": name,
                "position": neuron.position,
                "token": setting.tokens[setting.column(name, neuron.position)],
                "effect": effect,
                "activation": float(found.activations[neuron.site][neuron.position, neuron.index]),
            }
        )
    position = int(evaluator.batch.feed(evaluator.config).scored[0, -1])
    answer = "".join(setting.answer)
    rows.append({"node": ANSWER, "kind": "answer", "component": "logits", "position": position, "token": answer})
    parts = {"input": found.inputs, "bias": found.from_biases, "left_out": found.left_out}
    return pd.DataFrame(rows).assign(**{name: values.numpy() for name, values in parts.items()})


def _edge_rows(embeddings: pd.DataFrame, targets: pd.DataFrame, found: NeuronEdges) -> pd.DataFrame:
    """Every edge that is not zero, by target, and then the strongest first."""
    weights = torch.cat([found.from_embeddings, found.from_neurons], 1)
    incoming = weights.abs().sum(1) + found.from_biases.abs() + found.left_out.abs()
    sources = np.array([*embeddings.node, *targets.node[:-1]], dtype=object)
    target, source = weights.nonzero().T
    edges = pd.DataFrame(
        {
            "source": sources[source.numpy()],
            "target": targets.node.to_numpy()[target.numpy()],
            "weight": weights[target, source].numpy(),
            "share": (weights[target, source].abs() / incoming[target]).numpy(),
        }
    )
    return edges.iloc[np.lexsort((-edges.share, target.numpy()))].reset_index(drop=True)
