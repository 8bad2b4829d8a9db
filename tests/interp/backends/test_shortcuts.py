"""Each way in which the engine saves work gives what plain torch or TransformerLens gives, gradients too."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import SMALL, answer_length, configs, random_batch, random_state
from torch.nn import functional

from interp import Batch, Config
from interp.backends.build import build
from interp.backends.choice import choose_backend
from interp.backends.engine import attention, distinct, forward, kernels, nonlinearities
from interp.backends.engine.weights import Weights
from interp.models.hooks import HOOKS
from interp.models.sites import sites
from interp.models.tokens import at_positions


def sharing(cost):
    """Tiny models gain nothing from shared prefixes, so they must be told to share."""
    return mock.patch.object(distinct, "_GATHERING", cost)


@given(st.integers(1, 9), st.integers(1, 6), st.integers(0, 99))
def test_rows_share_an_owner_exactly_while_their_prefixes_agree(rows, width, seed):
    marks = np.random.default_rng(seed).integers(-1, 2, (rows, width))
    owners = distinct.prefix_owners(marks)
    for position in range(width):
        alike = (marks[:, None, : position + 1] == marks[:, : position + 1]).all(2)
        assert (alike == (owners[:, None, position] == owners[:, position])).all()
        assert alike[np.arange(rows), owners[:, position]].all()


@pytest.mark.lens
@given(configs(), st.integers(0, 99), st.booleans())
def test_a_shared_run_records_what_hooks_see(config, seed, recording):
    model, batch = build(config, random_state(config, seed)), random_batch(config, 8, seed, config.pads_freely)
    record = [site for kind in HOOKS for site in sites(config, kind)] if recording else []
    with sharing(-1):
        engine, hooks = (choose_backend(model, batch, name) for name in ("engine", "hooks"))
        feed = engine.feed(batch)
        ours, theirs = (executor.run(feed, record=record).outcome for executor in (engine, hooks))
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)
    for site in record:
        real = feed.mask(site.on_source)
        torch.testing.assert_close(ours.activations[site][real], theirs.activations[site][real], atol=1e-4, rtol=1e-4)


def test_a_prefix_is_computed_once_and_padding_never():
    config = Config(**SMALL | {"d_model": 256})
    batch = Batch.from_tokens([[1, 2, 3, 4], [1, 2, 3, 5], [1, 2], [6, 2, 3, 4]], [0, 0, 0, 0])
    with mock.patch.object(kernels, "linear", wraps=kernels.linear) as linear:
        forward.hidden(Weights.from_state(config, random_state(config)), batch.feed(config))
    queries_keys_and_values, output, *mlp = (len(call.args[0]) for call in linear.call_args_list[:4])
    assert queries_keys_and_values == 8  # tokens by position, two of them standing for padding
    assert [output, *mlp] == [9, 9, 9]


@given(configs(), st.integers(0, 99), st.booleans(), st.sampled_from([-1, math.inf]), st.sampled_from([0, 100]))
def test_trainings_gradients_are_those_of_the_plain_pass(config, seed, ragged, cost, few):
    """A callback on every site turns all shortcuts off. Where TransformerLens has the model, it is the reference."""
    state = random_state(config, seed)
    feed = random_batch(config, 8, seed, ragged, answer_length(config, 1 + seed % 2)).feed(config)

    def gradients(logits, tensors):
        weighting = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))
        return torch.autograd.grad((logits * weighting).sum(), tensors, materialize_grads=True)

    def of_engine(callback):
        weights = Weights.from_state(config, {name: x.requires_grad_() for name, x in state.items()})
        return gradients(forward.unembed(weights, forward.hidden(weights, feed, callback), feed), list(state.values()))

    with sharing(cost), mock.patch.object(attention, "_FOLDED_KEYS", few):
        ours = of_engine(None)
    if config.pads_freely and hasattr(model := build(config, state), "process_weights_"):
        own = {name.replace("._", "."): weight for name, weight in model.named_parameters()}
        theirs = gradients(at_positions(model(feed.tokens.clamp(min=0)), feed.scored), [own[name] for name in state])
    else:
        theirs = of_engine(lambda site, value: value)
    largest = max(float(gradient.abs().max()) for gradient in theirs)
    torch.testing.assert_close(ours, theirs, atol=1e-4 * largest, rtol=0)


@pytest.mark.parametrize("shape", [(128, 70), (70, 128)])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("tokens", [0, 3, 150])
def test_a_product_by_onednn_is_the_plain_one(rerouted, shape, transposed, tokens):
    generator = torch.Generator().manual_seed(0)
    weight, bias, x = (torch.randn(size, generator=generator) for size in (shape, shape[:1], (2, tokens, shape[1])))
    with torch.no_grad():
        found = kernels.linear(x, weight.T.contiguous().T if transposed else weight, bias)
    assert len(rerouted) == bool(tokens)
    torch.testing.assert_close(found, (x.double() @ weight.double().T + bias).float(), atol=1e-4, rtol=0)


@pytest.fixture
def rerouted(monkeypatch):
    """Whatever the processor and however small the model. Gives the list of the weights that oneDNN has met."""
    if not kernels._onednn():
        pytest.skip("this build of torch has no oneDNN")
    multiply, met = kernels._onednn(), []
    monkeypatch.setattr(kernels, "_onednn", lambda: lambda x, w, *rest: met.append(w) or multiply(x, w, *rest))
    monkeypatch.setattr(kernels, "_default_skips_avx512", lambda: True)
    monkeypatch.setattr(kernels, "_WORTH_REROUTING", 0)
    return met


@pytest.mark.parametrize(
    ("product", "taken"),
    [
        (lambda x, w, b: functional.linear(x, w, b), True),
        (lambda x, w, b: functional.linear(x.view(2, 3, 8).transpose(0, 1), w), True),
        (lambda x, w, b: functional.linear(x, w.T, None), True),
        (lambda x, w, b: functional.linear(x, w[2:5], b[2:5]), True),
        (lambda x, w, b: functional.linear(x, w[::2]), True),
        (lambda x, w, b: functional.linear(x, w[0].expand(5, 8)), True),
        (lambda x, w, b: torch.addmm(b[4:], x, w[:, 4:]), True),
        (lambda x, w, b: torch.addmm(b, x, w), True),
        (lambda x, w, b: torch.addmm(b, x, w.T), True),
        (lambda x, w, b: functional.linear(x, w, bias=b), False),
        (lambda x, w, b: functional.linear(x[0], w, b), False),
        (lambda x, w, b: functional.linear(x[:0], w, b), False),
        (lambda x, w, b: functional.linear(x, w[0]), False),
        (lambda x, w, b: functional.linear(x, w[:4], b[::2]), False),
        (lambda x, w, b: functional.linear(x.double(), w.double()), False),
        (lambda x, w, b: torch.addmm(b, x, w, beta=2), False),
        (lambda x, w, b: torch.addmm(x, x, w), False),
        (lambda x, w, b: torch.addmm(b[:1], x, w), False),
        (torch.autocast("cpu")(functional.linear), False),
        (torch.enable_grad()(functional.linear), False),
    ],
)
def test_a_rerouted_product_is_torchs_own(rerouted, product, taken):
    generator = torch.Generator().manual_seed(0)
    operands = [torch.randn(size, generator=generator) for size in ((6, 8), (8, 8), (8,))]
    with torch.no_grad(), kernels.rerouted_products(8):
        found = product(*operands)
    torch.testing.assert_close(found, product(*operands))
    assert bool(rerouted) == taken


@pytest.mark.lens
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_hooks_give_the_models_own_logits_when_rerouted(rerouted, family, name):
    model = family(name).model
    batch = Batch.from_tokens(torch.randint(1, 20, (4, 6), generator=torch.Generator().manual_seed(0)), [1, 2, 3, 4])
    hooks = choose_backend(model, batch, "hooks")
    found, met = hooks.run(hooks.feed(batch)).outcome.logits, len(rerouted)
    with torch.no_grad():
        torch.testing.assert_close(found, model(batch.prompts)[:, -1:], atol=1e-4, rtol=0)
    assert len(rerouted) == met > 2 * model.cfg.n_layers  # and none after our pass


def test_without_onednn_the_public_kernel_runs(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", None)
    monkeypatch.setattr(kernels, "_onednn", kernels._onednn.__wrapped__)
    monkeypatch.setattr(kernels, "_default_skips_avx512", lambda: True)
    with torch.no_grad():
        assert (kernels.linear(torch.ones(20, 4), torch.ones(3, 4), torch.ones(3)) == 5).all()


def test_gelu_by_the_sigmoid_is_gelu_by_tanh():
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e30, -1e13, -1e4, 0, 1e4, 1e13, 1e30])])
    expected = functional.gelu(x.double(), approximate="tanh").float()
    torch.testing.assert_close(nonlinearities.ACTIVATIONS["gelu_new"](x.clone()), expected, atol=1e-6, rtol=1e-6)
