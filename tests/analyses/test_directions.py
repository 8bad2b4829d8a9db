"""Probes and steering: on a model solved on paper, and against scikit-learn, plain hooks and autograd."""

from dataclasses import replace
from functools import partial

import numpy as np
import plain_hooks
import pytest
import safetensors.torch
import torch
import wired_directions as wired
from command_lines import run
from held_out import unrelated
from models import random_batch, random_model
from pretend_gpu import pretend_gpu
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression

import headwise as hw
from interp.backends.choice import choose_backend
from interp.backends.engine import forward
from interp.data.splits import find_groups
from interp.measure import das
from interp.measure.interchange import Pairs, random_basis
from interp.measure.metrics import LOGPROB
from interp.measure.places import Place
from interp.measure.probes import Probe
from interp.models.describe import describe
from interp.models.sites import parse

pytestmark = pytest.mark.lens
SITE = "L0.resid_post"


def cosine(a, b):
    return float(torch.nn.functional.cosine_similarity(a, b, dim=0))


def row_of(scores, component=SITE):
    return scores.to_frame().set_index("component").loc[component]


def labelled(batch, **columns):
    return batch.with_columns(**columns)


def test_a_probe_reads_both_variables_and_calls_only_one_used():
    model, data = wired.model(), wired.pairs(200)
    true, decoy = (hw.probe(model, data, label) for label in ("variable", "DECOY"))
    for scores, direction, used in ((true, wired.TRUE, True), (decoy, wired.DECOY, False)):
        row = row_of(scores)
        assert (row.effect, row.readable, row.used) == (1, True, used) and row.shuffled < 0.65
        assert row.low == pytest.approx(binomtest(200, 200).proportion_ci(method="wilson").low, abs=2e-3)
        assert cosine(scores.directions[SITE], direction) > 0.97
        assert not row_of(scores, "embed").readable and "embed" not in scores.directions
    assert "uses the probe's direction at L0.resid_post" in true.finding
    assert "uses the probe's" not in decoy.finding and "costs under 5%" in decoy.finding
    assert row_of(true)["drop"] == pytest.approx(true.baseline, rel=0.1)


def test_a_probe_scores_what_scikit_learn_does_on_plain_activations():
    model = random_model()
    batch = random_batch(describe(model), rows=60)
    y = (batch.prompts[:, 1] > 0).numpy().astype(int)
    batch = labelled(batch, y=y)
    x = np.stack([plain_hooks.Example(model, batch, row).activation("L1.resid_mid")[-1] for row in range(60)])
    right = np.zeros(60)
    for held in find_groups([batch]).folds(y, 0):
        scaled = (x - x[~held].mean(0)) / (x[~held] - x[~held].mean(0)).std()
        right[held] = LogisticRegression(max_iter=500).fit(scaled[~held], y[~held]).predict(scaled[held]) == y[held]
    for executor in ("engine", "hooks"):
        found = hw.probe(model, batch, "y", components="L1.resid_mid", executor=executor)
        assert found.per_example.effect.tolist() == right.tolist()


@pytest.mark.parametrize("classes", [2, 4])
def test_a_probe_of_few_wide_examples_is_the_regression_on_all_features(classes):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((15, 200)) / np.arange(1, 201)).astype("float32").repeat(2, 0) + 5  # with repeats
    labels = rng.permutation(30) % classes
    spread = (x - x.mean(0)).std()
    expected = LogisticRegression(tol=1e-10, max_iter=10_000).fit((x - x.mean(0, dtype=float)) / spread, labels)
    weights = Probe.fit(x, labels).weights[-len(expected.coef_) :] * spread
    assert np.linalg.norm(weights - expected.coef_) < 0.01 * np.linalg.norm(expected.coef_)


def test_rows_of_one_template_are_held_out_together():
    """The label is a fact about the filler alone, so it can be read only by having seen that filler."""
    model, data = wired.model(), wired.pairs(400)
    filler = data.prompts[:, 2].numpy()
    label = np.random.default_rng(0).permutation(wired.EQUALS)[filler] % 2
    options = {"components": "L0.resid_pre", "positions": 2}
    leaking = hw.probe(model, labelled(data, y=label), "y", **options)
    apart = hw.probe(model, labelled(data, y=label, Template=filler), "y", **options)
    assert leaking.to_frame().readable.item() and not apart.to_frame().readable.item()
    assert apart.summary["group"] == "Template"


@pytest.mark.parametrize("options", [{"label": "variable"}, {"method": "das"}], ids=["means", "das"])
def test_steering_finds_the_true_direction(options):
    model, data = wired.model(), wired.pairs(300)
    found = hw.steer(model, data, components=SITE, **options)
    row, direction = row_of(found), found.directions[SITE]
    assert (row.effect, row.whole, row.random) == (1, 1, 0) and not found.warnings
    assert abs(cosine(direction, wired.TRUE)) > 0.9 and float(direction.norm()) == pytest.approx(2, rel=0.15)
    curves = found.tables["strengths"].set_index(["pairs", "strength"]).value
    assert curves["along the direction", 0] < -10 < 10 < curves["along the direction", 1]
    written = found.tables["generations"]
    assert ((written.output == written["clean answer"]) == (written.strength != 0)).all()


def test_differences_that_cancel_get_a_warning():
    found = hw.steer(wired.model(), wired.pairs(200), components=SITE)
    assert any("largely cancel" in warning for warning in found.warnings)


def test_differences_that_cancel_exactly_get_the_same_advice():
    data = wired.pairs(20)
    both = hw.Batch.from_tokens(
        torch.cat([data.prompts, data.corrupt]),
        torch.cat([data.answers, data.wrong]),
        wrong=torch.cat([data.wrong, data.answers]),
        corrupt=torch.cat([data.corrupt, data.prompts]),
    )
    with pytest.raises(hw.InputError, match=r"cancel exactly.*label="):
        hw.steer(wired.model(), both, components=SITE)


def test_saved_directions_go_straight_into_edits(tmp_path):
    model, data = wired.model(), wired.pairs(200)
    found = hw.steer(model, data, components=SITE, label="variable")
    found.save(tmp_path)
    direction = safetensors.torch.load_file(tmp_path / "directions.safetensors")[SITE]
    assert torch.equal(direction, hw.Scores.load(tmp_path).directions[SITE])
    low = data[data.answers[:, 0] == 0]
    edits = {"added": hw.Edit(SITE, hw.Add(direction), -1), "gone": hw.Edit(SITE, hw.Project(direction), -1)}
    effects = hw.measure(model, low, edits)
    assert [effects["added"], effects["gone"]] == pytest.approx([32, 16], rel=0.05)


PLACES = {
    "decoder": "L0.resid_pre L0.resid_mid L1.resid_post L0H1 L1H0.q L0H0.k L0H1.v L0.attn L1.mlp L0.neurons",
    "encoder-decoder": "enc.L0.resid_post enc.L1.resid_post enc.L0H1 cross.L0H1 dec.L0.resid_post dec.L1.mlp",
    "classifier": "L0.resid_post L1.resid_post L0H1",
}


@pytest.mark.parametrize("architecture", PLACES)
@pytest.mark.parametrize("position", [-1, 1])
def test_the_loss_and_gradient_of_a_swap_are_those_of_hooks_and_of_a_sweep(architecture, position):
    model = random_model(architecture=architecture)
    config = describe(model)
    batch = random_batch(config, rows=5, ragged=architecture == "decoder", answer=1 + config.generates)
    names = [
        name for name in PLACES[architecture].split() if position == -1 or not name.startswith(("dec", "cross.L0"))
    ]
    places, pairs, found = [Place(parse(name, config)[0], position) for name in names], Pairs.of(batch), {}
    for executor in ("engine", "hooks"):
        with torch.no_grad():
            held = das._Minibatch(choose_backend(model, batch, executor), pairs, places, LOGPROB)
        for name, place in zip(names, places, strict=True):
            basis = random_basis(2, place.width(config), 0).requires_grad_()
            loss = held.loss(place, basis)
            found[executor, name] = loss.detach(), torch.autograd.grad(loss, basis, materialize_grads=True)[0]
            edit = hw.Edit(name, hw.Project(basis.detach(), batch), position)
            swept = hw.measure(model, pairs.base, {"swap": edit}, metric="logprob")
            assert -float(loss.detach()) * das.BATCH / 5 == pytest.approx(swept.baseline - swept["swap"], abs=1e-4)
    for name in names:
        torch.testing.assert_close(found["engine", name], found["hooks", name], atol=1e-4, rtol=1e-3)


def test_layers_below_the_site_do_not_run_at_each_step(monkeypatch):
    model, counts, decode = random_model(n_layers=4), [], forward.decode
    batch = random_batch(describe(model), rows=24)
    backend, places, starts = choose_backend(model, batch), [Place(parse("L2.resid_post", describe(model))[0], -1)], []

    def noted(w, x, layout, memory, first=0, *rest, **named):
        starts.append(first)
        return decode(w, x, layout, memory, first, *rest, **named)

    monkeypatch.setattr(forward, "decode", noted)
    for steps in (5, 25):
        starts.clear()
        das.learn_subspaces(backend, Pairs.of(batch), places, LOGPROB, rank=1, steps=steps, seed=0)
        counts.append((starts.count(0), starts.count(3)))
    assert counts[0][0] == counts[1][0] and counts[1][1] - counts[0][1] == 20


def test_das_learns_the_same_however_little_memory_there_is(monkeypatch):
    model, loss = random_model(), das._Minibatch.loss
    batch = random_batch(describe(model), rows=12)
    backend, places = choose_backend(model, batch), [Place(part, -1) for part in parse([SITE, "L1H0"], describe(model))]
    monkeypatch.setattr(das, "_HELD_FLOATS", 1)
    monkeypatch.setattr(das, "_FEWEST_HELD", 6)
    learn = partial(
        das.learn_subspaces, pairs=Pairs.of(batch), places=places, objective=LOGPROB, rank=1, steps=4, seed=0
    )
    expected = learn(backend)
    torch.testing.assert_close(learn(replace(backend, memory_budget=1e6)), expected)

    def in_little_memory(self, place, basis):
        if len(self._source) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return loss(self, place, basis)

    monkeypatch.setattr(das._Minibatch, "loss", in_little_memory)
    torch.testing.assert_close(learn(backend), expected, atol=1e-4, rtol=0)


def test_interchange_accuracy_equals_plain_hooks():
    model = random_model()
    fitting, test = (random_batch(describe(model), rows=20, seed=seed) for seed in (1, 2))
    fitting = unrelated(fitting)
    found = hw.steer(model, test, validation=fitting, components=SITE, method="das", rank=2, metric="pair_accuracy")
    basis, expected = found.directions[SITE], []
    for row in range(len(test)):
        source, base = plain_hooks.Example(model, test, row), plain_hooks.Example(model, test.corrupted(), row)
        given = source.activation(SITE)[-1]

        def swap(x, given=given):
            x[-1] += (given - x[-1]) @ torch.linalg.pinv(basis) @ basis
            return x

        with plain_hooks.hooked(model, SITE, swap):
            logits = base.logits()[0]
        expected.append(float(logits[test.answers[row, 0]] > logits[test.wrong[row, 0]]))
    assert found.per_example.effect.tolist() == expected


def test_the_results_are_the_same_on_another_device():
    model, data = wired.model(), wired.pairs(60)
    calls = [lambda: hw.probe(model, data, "variable"), lambda: hw.steer(model, data, method="das", steps=5)]
    expected = [call().to_frame().effect.tolist() for call in calls]
    with pretend_gpu():
        model.to("cuda")
        assert [call().to_frame().effect.tolist() for call in calls] == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, d: hw.probe(m, d, "colour"), "colour.*variable"),
        (lambda m, d: hw.probe(m, labelled(d, y=["a"] * 40), "y"), "needs two values"),
        (lambda m, d: hw.probe(m, labelled(d, y=range(40)), "y"), "40 different values"),
        (lambda m, d: hw.probe(m, labelled(d, y=["a", None] * 20), "y"), "is empty in"),
        (lambda m, d: hw.probe(m, d, "variable", group="variable"), "held out together"),
        (lambda m, d: hw.probe(m, d, "variable", positions=9), "position 9"),
        (lambda m, d: hw.probe(m, d, "variable", components="mlps"), "attention-only"),
        (lambda m, d: hw.steer(m, replace(d, corrupt=None, wrong=None)), "corrupt"),
        (lambda m, d: hw.steer(m, d, rank=2), "one direction"),
        (lambda m, d: hw.steer(m, d, rank=17, method="das"), "more than the 16 features"),
        (lambda m, d: hw.steer(m, d, components="L0.resid_pre"), "same activations"),
        (lambda m, d: hw.ablate(m, d).directions, "no directions"),
    ],
)
def test_a_question_that_has_no_answer_is_refused(call, message):
    with pytest.raises(hw.InputError, match=message):
        call(wired.model(), wired.pairs(40))


def test_labels_that_differ_in_case_or_spaces_are_one_class():
    data = wired.pairs(40)
    typed = [[" No", "no", "yes ", "Yes"][2 * int(v) + row % 2] for row, v in enumerate(data.answers[:, 0])]
    found = hw.probe(wired.model(), labelled(data, y=typed), "y", components=SITE)
    assert len(found.summary["classes"]) == 2 and found[SITE] == 1 and "count as one" in found.warnings[0]


@pytest.mark.parametrize(
    ("arguments", "rows"),
    [
        ("probe --label units_carry --examples 80", 6),
        ("probe --label carry --components enc.L1.resid_post --positions 2,6 --examples 80", 2),
        ("steer --examples 30", 4),
        ("steer --examples 30 --method das --steps 4 --rank 2 --components cross.L0.attn", 1),
    ],
)
def test_the_commands_on_an_encoder_decoder(arguments, rows, addition_run, tmp_path):
    name, *flags = arguments.split()
    assert run(name, addition_run, *flags, "--out", tmp_path) == 0
    found = hw.Scores.load(tmp_path)
    assert len(found.to_frame()) == rows and found.to_frame().effect.between(0, 1).all() and found.directions
    assert (tmp_path / "directions.safetensors").is_file()
