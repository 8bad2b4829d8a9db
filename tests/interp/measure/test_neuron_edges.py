"""An edge is what its target loses without its source, in a model whose patterns, norms and other neurons are held."""

import re
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import pytest
import torch
import zoo
from hypothesis import given, settings
from models import SMALL, answer_length, configs, random_batch, random_state
from zoo_table import CLEAN, TABLE

import interp
from interp import Batch, Config
from interp.backends.choice import choose_backend
from interp.backends.on_engine import Engine
from interp.measure.neuron_edges import Neuron, neuron_edges
from interp.models.adapters.model_state import ModelState
from interp.models.sites import Site, sites
from interp.models.text import IdCodec


def parts_added_up(found):
    return found.from_embeddings.sum(1) + found.from_neurons.sum(1) + found.from_biases + found.left_out


def every_neuron(config, feed):
    return [
        Neuron(site, index, position)
        for site in sites(config, "neurons")
        for position in range(feed.side(site.on_source).shape[1])
        for index in range(config.d_mlp)
    ]


@settings(max_examples=25)
@given(configs())
def test_edges_and_biases_add_up_to_each_input_and_nothing_is_left_out_of_a_whole_graph(config):
    config = replace(config, d_mlp=3)
    engine = Engine.of(ModelState(config, random_state(config), IdCodec()))
    example = replace(random_batch(config, answer=answer_length(config, 2))[0], wrong=None)
    feed = engine.feed(example)
    every = every_neuron(config, feed)
    whole, part = neuron_edges(engine, example, every), neuron_edges(engine, example, every[::3])

    logits = engine.run(feed).outcome.logits[0]
    centred = (logits - logits.mean(1, keepdim=True)).gather(1, example.answers.T)
    assert float(whole.inputs[-1]) == pytest.approx(float(centred.sum()), abs=1e-4)
    for found in (whole, part):
        assert parts_added_up(found) == pytest.approx(found.inputs, abs=1e-4, rel=1e-4)
    assert whole.left_out.abs().max() < 1e-4
    others = [number for number in range(len(every)) if number % 3]
    assert float(part.left_out[-1]) == pytest.approx(float(whole.from_neurons[-1, others].sum()), abs=1e-4)


def test_little_memory_and_half_precision_weights_give_the_same_edges():
    config = Config(**SMALL)
    state = {name: tensor.bfloat16() for name, tensor in random_state(config).items()}
    wide = Engine.of(ModelState(config, {name: tensor.float() for name, tensor in state.items()}, IdCodec()))
    narrow = replace(Engine.of(ModelState(config, state, IdCodec())), memory_budget=1e-9)
    example = random_batch(config)[0]
    chosen = every_neuron(config, wide.feed(example))[::7]
    expected, found = (neuron_edges(engine, example, chosen) for engine in (wide, narrow))
    assert expected.from_neurons.count_nonzero() > len(chosen)
    for name in ("inputs", "from_embeddings", "from_neurons", "from_biases", "left_out"):
        torch.testing.assert_close(getattr(found, name), getattr(expected, name), atol=1e-5, rtol=1e-5)


class HeldOriginal(zoo.Reference):
    """Hugging Face's model. Each run after the first has the first's patterns, neurons and divisors of norms."""

    def __init__(self, model, tokens):
        super().__init__(model)
        self.tokens, self.first = tokens, {}

    def inputs(self, neuron=None, embedding=None):
        """The last layer's pre-activations, and the uncapped logits, without a neuron or an embedding."""
        seen, patterns, softmax = {}, iter(range(len(self.blocks))), torch.nn.functional.softmax

        def held_softmax(*arguments, **options):
            return self.first.setdefault(next(patterns), softmax(*arguments, **options))

        def held_neurons(layer, x):
            x = self.first.setdefault(self.mlp(layer), x).clone()
            if neuron and neuron.site.layer == layer:
                x[0, neuron.position, neuron.index] = 0
            return x

        def without_embedding(x):
            return x if embedding is None else x.index_fill(1, torch.tensor(embedding), 0)

        readers = {
            "in": self._find(self.blocks[-1], r"mlp\.(up_proj|c_fc|dense_h_to_4h|fc1)"),
            "gate": self._find(self.blocks[-1], r"mlp\.gate_proj"),
            "logits": self.model.get_output_embeddings(),
        }
        outputs = [(module, lambda x, n=name: seen.setdefault(n, x)) for name, module in readers.items() if module]
        inputs = [(self.mlp(layer), lambda x, layer=layer: held_neurons(layer, x)) for layer in range(2)]
        with ExitStack() as stack:
            stack.enter_context(mock.patch("torch.nn.functional.softmax", held_softmax))
            for module in self.model.modules():
                if re.search("(RMS|Layer)Norm", type(module).__name__):
                    stack.enter_context(module.register_forward_hook(self._held_norm))
            self.run(self.tokens, [*inputs, (self.blocks[0], without_embedding)], outputs)
        return {name: x[0] for name, x in seen.items()}

    def _held_norm(self, norm, arguments, output):
        x = arguments[0] if "RMS" in type(norm).__name__ else arguments[0] - arguments[0].mean(-1, keepdim=True)
        eps = getattr(norm, "eps", getattr(norm, "variance_epsilon", None))
        divisor = (x.square().mean(-1, keepdim=True) + eps).sqrt()
        bias = norm.forward(torch.zeros_like(x))
        return (output - bias) * divisor / self.first.setdefault(norm, divisor) + bias


@pytest.mark.lens
@pytest.mark.parametrize(
    "name", ["gpt2", "neox-parallel", "llama-tied-llama3", "gemma2-capped", "olmo2", "qwen3-window"]
)
def test_edges_equal_removals_in_hugging_faces_model_with_the_same_things_held(name, tmp_path):
    model_type, switches, _ = TABLE[name]
    original = zoo.original(zoo.config(model_type, **switches))
    original.save_pretrained(tmp_path)
    example = Batch.from_tokens([CLEAN[2]], [7])
    engine = choose_backend(interp.load_pretrained(tmp_path), example, "engine")
    sources = [Neuron(Site("neurons", 0), index, 10) for index in range(24)]
    found = neuron_edges(engine, example, [*sources, Neuron(Site("neurons", 1), 9, 10)])
    source = int(found.from_neurons[-2:].abs().amin(0).argmax())

    held = HeldOriginal(original, CLEAN[2])
    whole = held.inputs()

    def lost(after):
        """By the target and by the answer. Of a gated neuron, each factor has half."""
        change = {name: whole[name] - after[name] for name in whole}
        neurons = change["in"]
        if "gate" in whole:
            neurons = (change["in"] * whole["gate"] + whole["in"] * change["gate"]) / 2
        logits = change["logits"][-1]
        return pytest.approx([float(neurons[10, 9]), float(logits[7] - logits.mean())], abs=2e-5)

    assert float(found.inputs[-2]) == pytest.approx(float((whole["in"] * whole.get("gate", 1))[10, 9]), abs=2e-5)
    assert found.from_neurons[-2:, source].abs().min() > 5e-4
    assert found.from_neurons[-2:, source].tolist() == lost(held.inputs(neuron=sources[source]))
    assert found.from_embeddings[-2:, 4].tolist() == lost(held.inputs(embedding=4))
    assert parts_added_up(found) == pytest.approx(found.inputs, abs=1e-4)
