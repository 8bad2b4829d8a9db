"""Every operation at every kind of site: the engine equals hooks, and hooks equal a plain torch hook."""

from dataclasses import replace

import numpy as np
import plain_hooks
import pytest
import torch
from agreement import assert_all_agree, values
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from models import answer_length, configs, random_batch, random_model, random_state

import interp
from analyses.measure import measure
from interp import Add, Batch, Edit, InputError, Knockout, Mean, Noise, Project, Resample, Scale, Set, Zero
from interp.backends.build import build
from interp.backends.choice import choose_backend
from interp.backends.engine import replay
from interp.measure.bind import bind
from interp.measure.generation import generate
from interp.measure.metrics import LOGIT_DIFF
from interp.models.describe import describe
from interp.models.sites import components, features
from interp.models.tokens import unpadded

pytestmark = pytest.mark.lens

KINDS = ["resid_pre", "q", "k", "v", "pattern", "z", "attn_out", "resid_mid", "mlp_out", "resid_post"]
OPERATIONS = [
    "zero",
    "mean",
    "other mean",
    "corrupt",
    "donor",
    "add",
    "add each",
    "set each",
    "scale",
    "project",
    "swap",
    "own",
]


def operation(name, config, part, batch, seed):
    width, generator = features(config, part.site) or config.n_ctx, torch.Generator().manual_seed(seed)

    def vectors(*rows):
        return torch.randn(*rows, width, generator=generator) * 0.5

    shifted = batch[torch.arange(len(batch)).roll(1)]
    return {
        "zero": Zero,
        "mean": Mean,
        "other mean": lambda: Mean(random_batch(config, 5, seed + 100)),
        "corrupt": lambda: Resample(batch.corrupted()),
        "donor": lambda: Resample(shifted),
        "add": lambda: Add(vectors()),
        "add each": lambda: Add(vectors(len(batch))),
        "set each": lambda: Set(vectors(len(batch))),
        "scale": lambda: Scale(-1.5),
        "project": lambda: Project(vectors(2)),
        "swap": lambda: Project(vectors(), source=shifted),
        "own": lambda: torch.sin,
        "noise": lambda: Noise(0.3, seed),
        "knockout": lambda: Knockout([0, -1]),
    }[name]()


@pytest.mark.parametrize("name", [*OPERATIONS, "noise", "knockout"])
def test_each_operation_at_each_kind_of_site(name):
    model = random_model()
    config = describe(model)
    batch = random_batch(config, rows=5, answer=2)
    parts = [components(config, kind)[0] for kind in (["pattern"] if name == "knockout" else KINDS)]
    places = [[1, -1], None] * len(parts)
    edits = [
        [Edit(str(part), operation(name, config, part, batch, 0), where)]
        for part, where in zip(parts * 2 if name == "knockout" else parts, places, strict=False)
    ]
    found = assert_all_agree(model, batch, edits)
    assert ((found - values(model, batch, [[]], "engine")).abs().amax(1) > 1e-4).all()


@st.composite
def cases(draw, generating=False):
    config, seed = draw(configs()), draw(st.integers(0, 99))
    assume(config.generates or not generating)
    batch = random_batch(config, 5, seed, draw(st.booleans()), answer_length(config, draw(st.sampled_from([1, 3]))))
    edits = []
    for number in range(draw(st.integers(1, 3))):
        name = draw(st.sampled_from([*OPERATIONS, "noise", "knockout"]))
        kinds = ["pattern"] if name == "knockout" else [kind for kind in KINDS if components(config, kind)]
        parts = components(config, draw(st.sampled_from(kinds)))
        parts = draw(st.lists(st.sampled_from(parts), min_size=1, max_size=2, unique=True))
        positions = draw(st.sampled_from([None, None, "last", 0, [-1, 0]]))
        edits.append(Edit(list(map(str, parts)), operation(name, config, parts[0], batch, seed + number), positions))
    return build(config, random_state(config, seed)), batch, edits


@settings(max_examples=40)
@given(cases())
def test_any_edits_together_on_any_model(case):
    model, batch, edits = case
    assert_all_agree(model, batch, [edits, edits[:1]])
    both = (values(model, batch, [edits], executor, LOGIT_DIFF) for executor in ("engine", "hooks"))
    torch.testing.assert_close(*both, atol=2e-4, rtol=2e-4)


@settings(max_examples=20)
@given(cases(generating=True))
def test_generation_and_beam_search_make_the_same_edits(case):
    model, batch, edits = case
    batch = replace(batch, answers=batch.answers[:, :1], wrong=None)
    backends = [choose_backend(model, batch, executor) for executor in ("engine", "hooks")]
    greedy, searched = (
        [generate(backend, batch, 3, bind(backend, batch, edits), beam).tolist() for backend in backends]
        for beam in (1, 3)
    )
    assert greedy[0] == greedy[1] and searched[0] == searched[1]
    if not any(isinstance(edit.operation, Noise) for edit in edits):
        assert greedy[0] == plain_hooks.greedy(model, batch, edits, 3)


@given(cases())
def test_edited_makes_the_same_edits_as_measure(case):
    model, batch, edits = case
    means = [edit.operation for edit in edits if isinstance(edit.operation, Mean)]
    assume(all(mean.reference is None for mean in means))
    expected = values(model, batch, [edits], "engine")
    edits = [Edit(e.components, Mean(batch) if e.operation in means else e.operation, e.positions) for e in edits]
    with interp.edited(model, *edits):
        found = values(model, batch, [[]], "auto")
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-4)


@pytest.fixture(scope="module")
def model():
    return random_model()


@pytest.fixture(scope="module")
def batch(model):
    return random_batch(describe(model), rows=10)


def test_edits_are_made_in_order(model, batch):
    add, scale = Edit("L0.mlp", Add(torch.arange(12))), Edit("L0.mlp", Scale(2))
    once = Edit("L0.mlp", lambda x: 2 * (x + torch.arange(12)))
    scores = measure(model, batch, {"add, scale": [add, scale], "scale, add": [scale, add], "once": once})
    assert scores["add, scale"] == pytest.approx(scores["once"], abs=1e-6)
    assert scores["scale, add"] != pytest.approx(scores["once"], abs=1e-3)


def test_noise_is_gaussian_and_depends_on_no_chunk(model, monkeypatch):
    same = Batch.from_tokens([[1, 2, 3, 4]] * 60, [5] * 60)
    plain = interp.activations(model, same, "embed")["embed"]
    with interp.edited(model, Edit("embed", Noise(0.5, seed=1))):
        noise = interp.activations(model, same, "embed")["embed"] - plain
    assert (float(noise.mean()), float(noise.std())) == pytest.approx((0, 0.5), abs=0.03)
    assert np.abs(np.corrcoef(noise.flatten(1).T) - np.eye(48)).mean() < 0.15
    expected = values(model, same, [[Edit("embed", Add(noise[:, 2]), 2)]], "hooks")
    monkeypatch.setattr("interp.backends.backend.CACHE_FLOATS", 5000)
    monkeypatch.setattr(replay, "CHUNK_FLOATS", 1)
    found = values(model, same, [[Edit("embed", Noise(0.5, seed=1), 2)], [Edit("embed", Noise(0.5), 2)]], "engine")
    torch.testing.assert_close(found[:1], expected, atol=1e-5, rtol=0)
    assert (found[0] != found[1]).all()


def test_a_function_is_given_the_edited_tokens_alone(model, batch):
    shapes = []
    measure(model, batch, Edit("L0H1", lambda x: shapes.append(x.shape) or x, "last"), executor="hooks")
    assert shapes == [(10, 4)]


def test_a_basis_counts_for_its_span_alone(model, batch):
    a, b = torch.randn(2, 12, generator=torch.Generator().manual_seed(0))
    bases = {"plain": torch.stack([a, b]), "redundant": torch.stack([a * 1e-4, a + b, 3 * b - a, 0 * a]).numpy()}
    scores = measure(model, batch, {name: Edit("L0.resid_post", Project(basis)) for name, basis in bases.items()})
    assert scores["plain"] == pytest.approx(scores["redundant"], abs=1e-5)


def test_a_layers_pattern_is_all_its_heads(model, batch):
    cut = Knockout(1)
    scores = measure(model, batch, [Edit("L0.pattern", cut), Edit(["L0H0.pattern", "L0H1.pattern"], cut)])
    assert scores["L0.pattern"] == scores["L0H0.pattern+L0H1.pattern"] != 0


def test_activations_are_those_of_the_cache(model):
    batch = random_batch(describe(model), answer=2)
    names = ["embed", "L1H0", "L0.mlp", "L1H1.pattern"]
    every, last = (interp.activations(model, batch, names, positions=where) for where in (None, "last"))
    for name in names:
        for row in range(len(batch)):
            expected = plain_hooks.Example(model, batch, row).activation(name.replace("embed", "L0.resid_pre"))
            expected = plain_hooks.as_wide(expected, every[name])
            torch.testing.assert_close(every[name][row, : len(expected)], expected, atol=1e-5, rtol=0)
            assert not every[name][row, len(expected) :].any()
            torch.testing.assert_close(last[name][row], every[name][row, len(unpadded(batch.prompts[row])) - 1])
    found = interp.activations(model, batch, "L1.pattern", positions=[0, -1])["L1.pattern"]
    torch.testing.assert_close(found[:, 1, 1], last["L1H1.pattern"])
    with pytest.raises(InputError, match=r"no position -5 in .*rows"):
        interp.activations(model, batch, "L1H0", positions=-5)


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        (lambda b: Edit("L0H0", Zero), "not its class"),
        (lambda b: Edit("L0H0", "zero"), "not 'zero'"),
        (lambda b: Edit(3, Zero()), "given by name"),
        (lambda b: Edit("L7H0", Zero()), "no component 'L7H0'"),
        (lambda b: Edit("L0H0", Zero(), 9), "no example has position 9"),
        (lambda b: Edit("L0H0", Add(torch.ones(12))), "L0H0 has 4 features, but Add was given 12"),
        (lambda b: Edit("L0H0", Add(torch.ones(3, 4))), "each of the 10 examples, but has 3"),
        (lambda b: Edit("L0H0", Add(torch.ones(1, 10, 4))), r"not the shape \[1, 10, 4\]"),
        (lambda b: Edit("L0H0", Add([np.nan] * 4)), "finite"),
        (lambda b: Edit("L0H0", Add("north")), "not 'north'"),
        (lambda b: Edit("L0H0", Scale([1, 2])), "one finite number"),
        (lambda b: Edit("L0H0", Noise(-1)), "negative"),
        (lambda b: Edit("L0H0", Project(torch.zeros(4))), "spans nothing"),
        (lambda b: Edit("L0H0", Resample(b[:3])), "each of the 10 examples, but has 3"),
        (lambda b: Edit("L0H0", Resample(b.corrupt)), "must be a Batch"),
        (lambda b: Edit("L0H0", Knockout(0)), "such as L0H0.pattern"),
        (lambda b: Edit("L0.pattern", Knockout(9)), "no example has key position 9"),
        (lambda b: Edit("L0H0", lambda x: None), "not None"),
        (lambda b: Edit("L0H0", lambda x: x[:, 0]), "not the shape"),
        (lambda b: {}, "nothing to measure"),
        (lambda b: {"mine": Zero()}, "expected an Edit"),
        (lambda b: [Edit("L0H0", Zero()), Edit("L0H0", Scale(2))], "name them yourself"),
    ],
)
def test_mistakes_are_named(model, batch, edits, message):
    with pytest.raises(InputError, match=message):
        measure(model, batch, edits(batch))
