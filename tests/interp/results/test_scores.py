"""A result is its values by example. Everything else is derived from them, when it is asked for."""

from functools import partial

import command_lines
import numpy as np
import pandas as pd
import plain_hooks
import pytest
import safetensors.numpy
import torch
from models import random_batch, random_model
from scipy import stats

import headwise as hw
from analyses.ablate.view import AblationView
from interp.models.describe import describe

SIDES = ["left", "right", "right"] * 4


@pytest.fixture(scope="module")
def model():
    return random_model()


@pytest.fixture(scope="module")
def data(model):
    return random_batch(describe(model), rows=12).with_columns(side=SIDES)


ANALYSES = {
    "ablate": partial(hw.ablate, components="all"),
    "groups": partial(hw.ablate, groups=["L0H0,L1H1", "L1H0"]),
    "accuracy": partial(hw.ablate_heads, metric="accuracy"),
    "screened": partial(hw.ablate_heads, screen=2),
    "prune": hw.prune_heads,
    "patch": partial(hw.patch, site="resid_pre", by_position=True),
    "attribute": hw.attribute,
    "attention": hw.attention,
    "weights": hw.weights,
    "find": partial(hw.find_circuit, exact=3),
    "check": partial(hw.check_circuit, circuit="L0H0,L1H1"),
    "measure": partial(hw.measure, edits={"=half": hw.Edit("L0.mlp", hw.Scale(0.5))}),
}


def test_each_examples_effect_is_that_of_a_plain_hook(model, data):
    table = hw.ablate_heads(model, data, heads="L0H1,L1H0", method="zero", metric="logprob").per_example
    assert len(table) == 24 and table.side.tolist() == SIDES * 2
    for row in table.itertuples():
        example = plain_hooks.Example(model, data, row.example)
        with plain_hooks.hooked(model, row.component, torch.zeros_like):
            ablated = example.logprob()
        assert (row.baseline, row.effect) == pytest.approx((example.logprob(), example.logprob() - ablated), abs=1e-5)


@pytest.mark.parametrize("name", ["ablate", "accuracy", "prune", "patch", "attribute", "attention", "check"])
def test_an_effect_is_the_mean_of_its_examples(model, data, name):
    scores = ANALYSES[name](model, data)
    keys = ["component", "position"][: 1 + (name == "patch")]
    means = scores.per_example.groupby(keys, sort=False).effect.mean()
    assert means.tolist() == pytest.approx(scores.to_frame().effect.tolist(), abs=1e-9)


@pytest.mark.parametrize("analysis", [partial(hw.ablate, method="zero"), hw.patch, hw.attention])
def test_a_group_is_its_examples_analysed_alone(model, data, analysis):
    grouped = analysis(model, data).by("Side")
    for side, rows in grouped.groupby("side"):
        alone = analysis(model, data[[each == side for each in SIDES]]).to_frame()
        columns = ["effect", "low", "high"]
        assert rows[columns].to_numpy() == pytest.approx(alone[columns].to_numpy(), abs=1e-3, rel=1e-3)


def test_an_edit_with_a_name_of_its_own_is_still_found_under_its_head(model, data):
    scores = hw.measure(model, data, {"quiet": hw.Edit("L1H1", hw.Scale(0.5))})
    assert scores.top() == ["quiet"] and scores.to_frame().components.tolist() == ["L1H1"]
    assert scores.profile.effects.component.tolist() == ["L1H1"] and scores.profile.panels[0].heads[0] == "L1H1"


def test_groups_by_labels_and_mistakes(model, data):
    scores = hw.ablate_heads(model, data)
    assert scores.by(np.array(SIDES)).effect.tolist() == scores.by("side").effect.tolist()
    assert "By side" in scores.split("side").figures and "By side" not in scores.figures
    with pytest.raises(hw.InputError, match=r"no column 'case'; they have clean, answer, side"):
        scores.by("case")
    with pytest.raises(hw.InputError, match="each of the 12 examples, not 2"):
        scores.by([0, 1])


def test_a_difference_is_paired_by_example(model, data):
    distinct = data[np.unique(data.prompts, axis=0, return_index=True)[1]]
    zero, mean = (hw.ablate_heads(model, distinct, method=method) for method in ("zero", "mean"))
    row = (zero - mean).to_frame().iloc[2]
    each = [scores.per_example.set_index("component").effect[row.component].to_numpy() for scores in (zero, mean)]
    expected = stats.ttest_rel(*each)
    assert (row.effect, row.low, row.high) == pytest.approx(
        ((each[0] - each[1]).mean(), *expected.confidence_interval())
    )
    assert not (zero - zero).to_frame()[["effect", "low", "high"]].any(axis=None)


def test_what_does_not_pair_up_is_refused(model, data):
    scores = hw.ablate_heads(model, data, method="zero")
    for other, message in [
        (hw.ablate_heads(model, data[::-1], method="zero"), "same examples in the same order"),
        (hw.ablate_heads(model, data, metric="logprob"), "measure both in the same way"),
        (hw.patch(model, data), "measure both in the same way"),
        (hw.ablate(model, data, components="mlps"), "share no row"),
        (3, "only another result"),
    ]:
        with pytest.raises(hw.InputError, match=message):
            scores - other


@pytest.mark.parametrize("name", ANALYSES)
def test_load_gives_back_what_was_saved(model, data, name, tmp_path):
    scores = ANALYSES[name](model, data)
    scores.save(tmp_path / "first")
    loaded = hw.Scores.load(tmp_path / "first")
    assert (type(loaded), loaded.summary, loaded.top()) == (type(scores), scores.summary, scores.top())
    pd.testing.assert_frame_equal(loaded.to_frame(), scores.to_frame())
    if name != "weights":
        pd.testing.assert_frame_equal(loaded.per_example, scores.per_example)
        pd.testing.assert_frame_equal(loaded.by("side"), scores.by("side"))
    loaded.save(tmp_path / "second")
    for path in (tmp_path / "first").glob("*.csv"):
        assert path.read_bytes() == (tmp_path / "second" / path.name).read_bytes()
    assert (loaded.finding, list(loaded.figures)) == (scores.finding, list(scores.figures))
    assert getattr(loaded, "circuit", None) == getattr(scores, "circuit", None)


def test_a_commands_results_load_by_name(addition_run, tmp_path):

    assert (
        command_lines.command("ablate")([str(addition_run), "--examples", "16", "--prune", "--out", str(tmp_path)]) == 0
    )
    assert hw.Scores.load(tmp_path).by("carry").examples.sum() == 16 * 24
    assert hw.Scores.load(tmp_path, "pruning").title == "Pruning"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'{"format": 3}', "upgrade Headwise"),
        (b'{"format": 1, "result": {"os.system": "ls"}}', "damaged"),
        (b"", "damaged"),
    ],
)
def test_a_file_that_is_no_result_is_refused(text, message, tmp_path):
    safetensors.numpy.save_file({"json": np.frombuffer(text, np.uint8)}, tmp_path / "scores.safetensors")
    with pytest.raises(hw.InputError, match=message):
        hw.Scores.load(tmp_path)


def test_nothing_is_drawn_until_it_is_asked_for_and_then_as_the_model_stood(data, monkeypatch):
    model = random_model()
    expected = hw.Report("Title", hw.ablate_heads(model, data)).html().partition("seconds")[0]
    with monkeypatch.context() as patched:
        for name in ("views", "finding"):
            patched.setattr(AblationView, name, None)
        scores = hw.ablate_heads(model, data)
        assert len(scores.to_frame()) == len(scores.by("side")) / 2 == len(scores.top(9))
    with torch.no_grad():
        model.blocks[0].attn.W_Q.zero_()
    assert hw.Report("Title", scores).html().startswith(expected)
