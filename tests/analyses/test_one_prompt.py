"""Text in place of examples, ablation by position, screened edits, and results on one example."""

import re

import numpy as np
import pytest
import torch
from models import random_batch, random_model

import headwise as hw
from interp.models.opening import open_model
from interp.report.views import Table

TEXTS = ["Mary and John went to the store", "John gave the book to"]


def test_texts_give_the_activations_and_patterns_of_plain_torch(family):
    tiny = family("gpt2")
    plain = tiny.original
    plain.set_attn_implementation("eager")
    found = hw.activations(tiny.model, TEXTS, "L0.resid_post", positions="last")["L0.resid_post"]
    patterns = hw.attention_patterns(tiny.model, TEXTS, heads="L1H2")["L1H2"]
    for row, text in enumerate(TEXTS):
        tokens = torch.tensor([open_model(tiny.model).codec.encode(text)])
        expected = plain(tokens, output_hidden_states=True, output_attentions=True)
        size = tokens.shape[1]
        assert torch.allclose(found[row], expected.hidden_states[1][0, -1], atol=1e-4)
        assert torch.allclose(patterns[row, :size, :size], expected.attentions[1][0, 2], atol=1e-5)
    scores = hw.attention(tiny.model, text, heads="L1H2", score="previous", max_tokens=0)
    assert scores["L1H2"] == pytest.approx(float(expected.attentions[1][0, 2].diagonal(-1).mean()), abs=1e-5)
    assert scores.summary["metric"] is None and "generated" not in scores.summary and not scores.warnings
    assert hw.activations(tiny.model, text, "embed")["embed"].shape[:2] == (1, size)


@pytest.mark.parametrize(
    ("given", "message"), [("", "is empty"), ("a " * 99, "context"), ([3, 4], "expected examples")]
)
def test_bad_text_is_refused(family, given, message):
    with pytest.raises(hw.InputError, match=message):
        hw.activations(family("gpt2").model, given, "embed")


@pytest.mark.parametrize("method", ["mean", "zero", "resample"])
@pytest.mark.parametrize("positions", [None, [1, "last"]])
def test_ablation_by_position_is_ablation_at_each(method, positions):
    model = random_model()
    data = random_batch(open_model(model).config, rows=10, ragged=positions is not None)
    shared = {"components": "L0H1,L0.mlp,L1H0.pattern", "method": method}
    table = hw.ablate(model, data, by_position=True, positions=positions, **shared).to_frame()
    assert list(table.position.unique()) == ([0, 1, 2, 3, 4] if positions is None else [1, -1])
    for position, rows in table.groupby("position"):
        alone = hw.ablate(model, data, positions=position, executor="hooks", **shared).to_frame()
        assert np.allclose(rows[["effect", "low", "high"]], alone[["effect", "low", "high"]], atol=1e-5)


def test_ragged_prompts_are_ablated_to_the_means_of_the_whole_ablation():
    """The last layer's output is read only at the last token, so ablating it there is ablating it everywhere."""
    model = random_model()
    data = random_batch(open_model(model).config, rows=7)
    scores = hw.ablate(model, data, components="L1H0,L1H1.pattern", by_position=True)
    table = scores.to_frame()
    whole = hw.ablate(model, data, components="L1H0,L1H1.pattern").to_frame()
    assert np.allclose(table[table.position == -1].effect, whole.effect, atol=1e-5)
    assert np.allclose(table[table.position < -1].effect, 0, atol=1e-6)
    assert "at position -1" in scores.finding or "none is shown" in scores.finding
    assert len(scores.figures["Effect of ablation"].data[0].z[0]) == data.prompts.shape[1]
    with pytest.raises(hw.InputError, match="one component at a time"):
        hw.ablate(model, data, groups="L0H0,L0H1", by_position=True)


def test_a_screen_of_own_edits_measures_the_largest():
    model = random_model(n_layers=3, n_heads=4)
    data = random_batch(open_model(model).config, ragged=False)
    heads = [f"L{layer}H{head}" for layer in range(3) for head in range(4)]
    edits = {f"{head}@{at}": hw.Edit(head, hw.Scale(0.5), at) for head in heads for at in (1, 2, 4)}
    edits["both"] = [hw.Edit("L0.mlp", hw.Zero()), hw.Edit("L1.mlp", lambda x: -x)]
    full = hw.measure(model, data, edits)
    screened = hw.measure(model, data, edits, screen=3)
    table = screened.to_frame()
    assert screened.top(3) == full.top(3)
    assert np.allclose(table.effect[table.exact], full.to_frame().effect[table.exact], atol=1e-5)
    assert table.exact.sum() == 3 and table.low[~table.exact].isna().all() and table.edited[~table.exact].isna().all()
    assert screened.summary["edits_measured"] < len(edits)


ON_ONE = {
    "ablate": lambda model, one: hw.ablate(model, one, method="zero"),
    "copies": lambda model, one: hw.ablate(model, one[[0, 0]], method="zero", metric="accuracy"),
    "neurons": lambda model, one: hw.ablate(model, one, method="zero", components="neurons", screen=3),
    "groups": lambda model, one: hw.ablate(model, one, method="zero", groups="L0H0,L1H1").split(["a"]),
    "difference": lambda model, one: hw.ablate(model, one, method="zero") - hw.ablate(model, one, method="resample"),
    "patch": lambda model, one: hw.patch(model, one, by_position=True),
    "attribute": lambda model, one: hw.attribute(model, one, method="zero"),
    "attention": hw.attention,
    "knockout": lambda model, one: hw.knockout(model, one, keys=1),
    "trace": lambda model, one: hw.trace(model, one.with_columns(subject=[1]), noise=1.0),
    "measure": lambda model, one: hw.measure(model, one, hw.Edit("L0H0", hw.Zero())),
    "circuit": lambda model, one: hw.check_circuit(model, one, "L0H0,L1H1"),
    "lens": hw.lens,
}


@pytest.mark.parametrize("name", ON_ONE)
def test_one_example_has_no_interval_class_or_talk_of_chance(name):
    model = random_model()
    scores = ON_ONE[name](model, random_batch(open_model(model).config)[0])
    captions = [getattr(view, "caption", getattr(view, "text", "")) for view in scores.views]
    words = " ".join([repr(scores), *captions])
    assert not re.search(r"interval|unclear|critical|chance|would settle|too few|these examples|Left out| low ", words)
    columns = {column for view in scores.views if isinstance(view, Table) for column in view.frame}
    assert not columns & {"low", "high", "class"}
    assert scores.to_frame().filter(["low", "high", "class"]).isna().all(axis=None)
