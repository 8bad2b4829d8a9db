"""A screen measures the largest effects, also those that the gradient in the unedited run does not see."""

import pandas as pd
import pytest
import torch
from models import random_batch, random_model

import headwise as hw
from interp import Config
from interp.backends.build import build
from interp.models.describe import describe
from interp.models.weight_names import shapes

NEURONS = 60
PAIR = hw.Batch.from_tokens([[0, 1]], [2], wrong=[3], corrupt=[[0, 0]])


def saturated(effects, ramp, activations):
    """Token 1 turns on all the neurons of layer 0, most of which add a little straight to the answer's logit.

    The last few add their `effects` through a ramp in layer 1, which is flat unless the neuron is within this range of
    shares of its activation. So their gradients are zero when they are on, and when they are off.
    """
    config = Config(4, 2, 32, 2, 1, 2, d_mlp=NEURONS, act_fn="relu", normalization_type=None)
    state = {name: torch.zeros(shape) for name, shape in shapes(config).items()}
    flag, output = 0, 1
    state["embed.W_E"][1, flag] = state["unembed.W_U"][output, 2] = 1
    state["blocks.0.mlp.W_in"][flag] = 1
    plain = NEURONS - len(effects)
    state["blocks.0.mlp.W_out"][:plain, output] = torch.linspace(0.1, 0.01, plain)
    for number, (effect, activation) in enumerate(zip(effects, activations, strict=True)):
        neuron, relay, pair = plain + number, 2 + number, slice(2 * number, 2 * number + 2)
        state["blocks.0.mlp.W_in"][flag, neuron] = activation
        state["blocks.0.mlp.W_out"][neuron, relay] = 1 / activation
        state["blocks.1.mlp.W_in"][relay, pair] = 1
        state["blocks.1.mlp.b_in"][pair] = -torch.tensor(ramp)
        state["blocks.1.mlp.W_out"][pair, output] = torch.tensor([effect, -effect]) / (ramp[1] - ramp[0])
    return build(config, state)


@pytest.mark.parametrize("executor", ["engine", "hooks"])
@pytest.mark.parametrize(
    "components", ["L0.neurons", [f"L0N{neuron}" for neuron in range(NEURONS)]], ids=["layer", "each"]
)
@pytest.mark.parametrize(
    ("effects", "ramp", "activations"),
    [
        pytest.param([5.0], (0.3, 0.7), [0.1], id="seen halfway"),
        pytest.param([5.0], (0.8, 0.9), [3.0], id="seen by its size"),
        pytest.param([1.0] * 19 + [5.0], (0.8, 0.9), [3.0] * 19 + [0.5], id="hidden among larger changes"),
        pytest.param([0.0] * 19 + [5.0], (0.8, 0.9), [3.0] * 19 + [0.5], id="and among ones that do nothing"),
    ],
)
def test_a_neuron_with_no_gradient_is_found(effects, ramp, activations, components, executor):
    model = saturated(effects, ramp, activations)
    options = {"components": components, "screen": 1, "executor": executor}
    ablated = hw.ablate(model, PAIR, method="zero", **options)
    patched = [hw.patch(model, PAIR, direction=direction, **options) for direction in ("denoise", "noise")]
    for scores, scale in ((ablated, 1), *((each, each.baseline) for each in patched)):
        first = scores.tables["estimates"].iloc[0]
        assert (first.component, first.estimate) == ("L0N59", 0)
        assert scores.top(1) == ["L0N59"] and scores["L0N59"] == pytest.approx(5 / scale, rel=1e-4)


def test_where_estimates_hold_nothing_more_is_measured():
    scores = hw.ablate(saturated([], (0.3, 0.7), []), PAIR, components="L0.neurons", method="zero", screen=15)
    assert scores.summary["neurons_measured"] == 15
    assert list(scores.to_frame().component) == [f"L0N{neuron}" for neuron in range(15)]


def test_a_screen_that_stops_early_says_so(monkeypatch):
    model = saturated([1.0] * 20, (0.8, 0.9), [3.0] * 20)
    options = {"components": "L0.neurons", "method": "zero", "screen": 1}
    assert not any("stopped" in text for text in hw.ablate(model, PAIR, **options).warnings)
    monkeypatch.setattr("interp.measure.screening._MOST_EXTRA", 15)
    assert any("stopped after measuring 16 neurons" in text for text in hw.ablate(model, PAIR, **options).warnings)


def largest(scores, count):
    table = scores.to_frame()
    table = table[table.exact] if "exact" in table else table
    return table.effect.abs().nlargest(count).tolist()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("analysis", "options"),
    [
        (hw.ablate, {"method": "zero"}),
        (hw.ablate, {"method": "mean", "metric": "kl"}),
        (hw.ablate, {"method": "resample", "metric": "logprob"}),
        (hw.patch, {"by_position": True}),
        (hw.patch, {"direction": "noise", "site": "pattern"}),
        (hw.patch, {"to": "L3H0.q,L3H1.v"}),
    ],
)
def test_on_random_models_the_largest_are_those_of_measuring_all(analysis, options, seed):
    model = random_model(seed, n_layers=4, n_heads=12, act_fn="gelu")
    batch = random_batch(describe(model), rows=5, seed=seed)
    expected = largest(analysis(model, batch, **options), 3)
    assert largest(analysis(model, batch, screen=5, **options), 3) == pytest.approx(expected, abs=1e-4, rel=1e-4)


@pytest.mark.parametrize("analysis", [hw.ablate, hw.patch])
@pytest.mark.parametrize("metric", ["kl", "logit_diff"])
def test_and_so_are_the_largest_neurons(analysis, metric):
    model = random_model(d_mlp=50, act_fn="gelu")
    batch = random_batch(describe(model), rows=5, answer=2)
    each = [f"L{layer}N{neuron}" for layer in range(2) for neuron in range(50)]
    expected = largest(analysis(model, batch, components=each, metric=metric), 3)
    screened = analysis(model, batch, components="neurons", metric=metric, screen=5)
    assert largest(screened, 3) == pytest.approx(expected, abs=1e-4, rel=1e-4)


@pytest.mark.slow
def test_gpt2s_early_neurons_for_number_are_measured():
    nouns = ["cat", "pilot", "river", "boy", "window", "student"]
    rows = [(f"The {noun}s", f"The {noun}", " are", " is") for noun in nouns]
    rows += [(corrupt, clean, wrong, answer) for clean, corrupt, answer, wrong in rows]
    model = hw.load_pretrained("gpt2")
    data = hw.read_prompts(pd.DataFrame(rows, columns=["clean", "corrupt", "answer", "wrong"]), model)
    scores = hw.patch(model, data, components="neurons", screen=10)
    assert scores.top(2) == ["L0N1175", "L2N2830"]
    place = scores.tables["estimates"].set_index("component").estimate.abs().rank(ascending=False)
    assert place["L0N1175"] > 10 and place["L2N2830"] > 10


@pytest.mark.slow
def test_distilgpt2s_third_largest_head_is_measured(ioi_file):
    model = hw.load_pretrained("distilgpt2")
    data = hw.read_prompts(ioi_file, model)[:4]
    whole, screened = (hw.ablate(model, data, method="zero", screen=screen) for screen in (None, 10))
    assert largest(screened, 5) == pytest.approx(largest(whole, 5), abs=1e-4)
    missed = screened.tables["estimates"].iloc[2]
    assert (missed.estimate, missed.measured) == pytest.approx((-0.015, -0.182), abs=1e-3)
