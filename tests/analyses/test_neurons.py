"""Neurons as components: edits equal plain hooks, estimates equal plain autograd, and neither passes for the other."""

from contextlib import contextmanager

import browsing
import command_lines
import families
import pandas as pd
import plain_hooks
import pytest
import torch
import zoo
from agreement import assert_all_agree
from held_out import unrelated
from models import random_batch, random_model
from pretend_gpu import pretend_gpu

import headwise as hw
from interp.backends import backend
from interp.models.describe import describe
from interp.models.tokens import unpadded
from interp.report.words import visible

pytestmark = pytest.mark.lens

MODELS = {
    "decoder": {},
    "gated": {"gated_mlp": True, "act_fn": "silu", "normalization_type": "RMS"},
    "encoder-decoder": {"architecture": "encoder-decoder", "act_fn": "gelu"},
}
OUTPUT_MATRIX = {
    "gpt2": "transformer.h.{}.mlp.c_proj",
    "llama": "model.layers.{}.mlp.down_proj",
    "neox": "gpt_neox.layers.{}.mlp.dense_4h_to_h",
    "gemma2": "model.layers.{}.mlp.down_proj",
    "t5-gated": "encoder.block.{}.layer.1.DenseReluDense.wo",
}
SUBJECTS = {
    "Mary went to the park": "Mary",
    "Then the tall zebra gave a book to": "tall zebra",
    "When John and": "John",
    "After a while, quizzical Anna": "quizzical Anna",
}


def small(kind="decoder", rows=6, **fields):
    model = random_model(**MODELS[kind] | fields)
    return model, random_batch(describe(model), rows=rows, answer=2)


@pytest.mark.parametrize("kind", MODELS)
def test_every_operation_equals_a_plain_hook(kind):
    model, batch = small(kind, rows=4)
    first, last = ("enc.L0", "dec.L1") if kind == "encoder-decoder" else ("L0", "L1")
    some, generator = [f"{first}N7", f"{first}N2", f"{last}N0"], torch.Generator().manual_seed(0)
    edits = [
        [hw.Edit(some, hw.Zero())],
        [hw.Edit(some[:2], hw.Mean(), [1, -1])],
        [hw.Edit(some, hw.Resample(batch.corrupted()))],
        [hw.Edit(some[0], hw.Resample(batch[[1, 2, 3, 0]]), -1)],
        [hw.Edit(some, hw.Scale(-2), -1), hw.Edit(f"{last}H0", hw.Zero())],
        [hw.Edit(some, hw.Add(torch.randn(4, 1, generator=generator)))],
        [hw.Edit(some, torch.cos)],
        [hw.Edit(some, hw.Noise(0.5))],
        [hw.Edit(f"{first}.neurons", hw.Project(torch.randn(2, 10, generator=generator)))],
    ]
    found = assert_all_agree(model, batch, edits)
    assert ((found - plain_hooks.logprobs(model, batch, [])).abs().amax(1) > 1e-4).all()


@contextmanager
def before_output_matrix(original, kind, layer, change):
    module = original.get_submodule(OUTPUT_MATRIX[kind].format(layer))
    with module.register_forward_pre_hook(lambda _, inputs: change(inputs[0].clone())):
        yield


@pytest.mark.parametrize("kind", OUTPUT_MATRIX)
def test_edits_at_spans_and_estimates_equal_hugging_face(kind, family):
    made, t5 = family(kind), kind.startswith("t5")
    frame = pd.DataFrame({"clean": list(SUBJECTS), "answer": "a", "subject": list(SUBJECTS.values())})
    data = hw.read_prompts(frame, made.model)
    layer, words, expected, estimates, seen = "enc.L0" if t5 else "L0", families.tokenizer(), [], 0, []

    def logprob(row, change):
        inputs = {"decoder_input_ids": data.prompts[row : row + 1]} if t5 else {}
        with before_output_matrix(made.original, kind, 0, change):
            logits = made.original(torch.tensor([unpadded(data.inputs[row])]), **inputs).logits
        return logits[0, -1].log_softmax(0)[data.answers[row, 0]]

    for row, (text, subject) in enumerate(SUBJECTS.items()):
        tokens, start = words(text, return_offsets_mapping=True, add_special_tokens=False), text.index(subject)
        shift = unpadded(data.inputs[row]).index(tokens.input_ids[0])
        span = [shift + n for n, (a, b) in enumerate(tokens.offset_mapping) if b > start and a < start + len(subject)]

        def zeroed(x, span=span):
            x[0, span, 3] = x[0, span, 11] = 0
            return x

        clean = logprob(row, lambda x: seen.append(x) or x)
        estimates += (torch.autograd.grad(clean, seen[-1])[0] * seen[-1])[0, span].sum(0).detach() / len(data)
        expected.append(float((clean - logprob(row, zeroed)).detach()))
        seen[-1] = float(seen[-1].detach()[0, span[-1], 3])

    assert max(map(abs, expected)) > 2e-3
    for executor in ("hooks", "engine")[: 1 + (kind != "t5-gated")]:
        options = {"positions": "subject", "method": "zero", "executor": executor}
        together = hw.ablate(made.model, data, groups=f"{layer}N3,{layer}N11", **options).per_example
        assert together.effect[:4].tolist() == pytest.approx(expected, abs=1e-4)
        ranked = hw.ablate(made.model, data, components=f"{layer}.neurons", screen=3, **options)
        found = ranked.tables["estimates"].set_index("component").estimate
        assert [found[f"{layer}N{n}"] for n in range(len(found))] == pytest.approx(estimates.tolist(), abs=1e-4)
        assert ("promoted" in ranked.tables) == (kind != "t5-gated")
        values = hw.activations(made.model, data, f"{layer}N3", positions="subject:last", executor=executor)
        assert values[f"{layer}N3"][:, 0].tolist() == pytest.approx(seen, abs=1e-4)
    assert all(weight.grad is None for weight in made.model.parameters())


@pytest.mark.parametrize("executor", ["engine", "hooks"])
@pytest.mark.parametrize(
    ("analysis", "options"),
    [
        (hw.ablate, {}),
        (hw.ablate, {"method": "resample", "positions": -1}),
        (hw.patch, {}),
        (hw.patch, {"direction": "noise"}),
    ],
)
def test_where_the_model_is_linear_estimates_are_exact(analysis, options, executor, monkeypatch):
    """Without norms, the last layer's neurons add straight to the logits."""
    monkeypatch.setattr(backend, "CACHE_FLOATS", 12_000)
    model = random_model(normalization_type=None)
    scores = analysis(model, random_batch(describe(model), 9), components="L1.neurons", executor=executor, **options)
    table = scores.tables["estimates"]
    assert table.estimate.abs().max() > 0.01
    assert table.estimate.tolist() == pytest.approx([scores[name] for name in table.component], abs=1e-4)
    assert scores.summary["estimate_correlation"] > 0.9999 and scores.summary["estimate_error"] < 1e-3


@pytest.mark.parametrize("analysis", [hw.ablate, hw.patch])
@pytest.mark.parametrize("kind", ["gated", "encoder-decoder"])
def test_only_measured_neurons_have_an_effect(analysis, kind, tmp_path):
    model, batch = small(kind)
    scores = analysis(model, batch, components="neurons", screen=4)
    table, estimates = scores.to_frame(), scores.tables["estimates"]
    assert len(estimates) == (40 if kind == "encoder-decoder" else 20) and "effect" not in estimates
    assert estimates.measured.dropna().abs().is_monotonic_decreasing
    assert estimates.estimate[estimates.measured.isna()].abs().is_monotonic_decreasing
    assert list(table.component) == list(estimates.component[:4])
    assert set(scores.per_example.component) == set(scores.top(99)) == set(table.component)
    named = analysis(model, batch, components=list(table.component)).to_frame()
    judged = ["class"] * (analysis is hw.ablate)  # the screen's verdicts allow for its choice of rows
    pd.testing.assert_frame_equal(table.drop(columns=judged), named.drop(columns=judged), atol=1e-5)
    assert scores.effects.chosen_from == len(estimates)
    assert estimates.measured[:4].tolist() == pytest.approx(table.effect.tolist())
    on_hooks = analysis(model, batch, components="neurons", screen=4, executor="hooks").tables["estimates"]
    pd.testing.assert_frame_equal(estimates[:10], on_hooks[:10], atol=1e-4)
    with pytest.raises(hw.InputError, match="0 rows"):
        scores[estimates.component[4]]
    assert "the largest 4 were judged" in scores.finding
    scores.save(tmp_path)
    assert len(pd.read_csv(tmp_path / "scores.csv")) == 4
    assert hw.Scores.load(tmp_path).finding == scores.finding


def test_an_accuracy_is_ranked_by_a_metric_that_has_a_gradient():
    model, batch = small(rows=12)
    smooth, counted = (hw.ablate(model, batch, components="neurons", metric=m) for m in ("logit_diff", "pair_accuracy"))
    pd.testing.assert_frame_equal(smooth.tables["estimates"], counted.tables["estimates"])
    assert counted.summary["ranked_by"] == "logit_diff" and set(counted.per_example.effect) <= {-1, 0, 1}


def test_attributions_names_are_accepted_and_a_last_neurons_path_is_its_whole_effect():
    model, batch = small("encoder-decoder")
    names = list(hw.attribute(model, batch, total=False).tables["neurons"].component[-3:])
    whole, direct = (hw.patch(model, batch, components=names, to=to) for to in (None, "logits"))
    assert [whole[name] for name in names] == pytest.approx([direct[name] for name in names], abs=1e-5)


def test_pruning_measures_what_it_says():
    model, batch = small(rows=10)
    scores = hw.prune_heads(
        model, batch, validation=unrelated(batch[:5]), heads="neurons", method="zero", metric="logprob"
    )
    table = scores.to_frame()
    expected = plain_hooks.logprobs(model, batch, [hw.Edit(list(table.component[:7]), hw.Zero())]).mean()
    assert len(table) == 20 and table.measured[6] == pytest.approx(float(expected), abs=1e-4)
    assert "20 neurons" in scores.finding


def test_a_neurons_top_examples_and_promoted_tokens():
    model, batch = small(rows=12, act_fn="gelu")
    scores = hw.ablate(model, batch, components="L1N4,L0H0")
    values = [plain_hooks.Example(model, batch, row).activation("L1N4")[:, 0] for row in range(len(batch))]
    examples = scores.tables["top-examples"]
    assert abs(examples.activation[0]) == pytest.approx(float(torch.cat(values).abs().max()), abs=1e-5)
    assert examples.text.is_unique and len(examples) == 5
    for found in examples.itertuples():
        assert found.activation == pytest.approx(float(values[found.row - 1][found.position]), abs=1e-5)
    with torch.no_grad():  # a huge activation drowns the rest of the stream, and leaves the neuron's own logits
        tokens = batch.prompts[:1, :3]
        with hw.edited(model, hw.Edit("L1N4", hw.Add([1e5]))):
            up = model(tokens)[0, -1]
        with hw.edited(model, hw.Edit("L1N4", hw.Add([-1e5]))):
            order = (up - model(tokens)[0, -1]).argsort(descending=True).tolist()
    assert list(map(int, scores.tables["promoted"].token)) == order[:5] + order[::-1][:5]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, b: hw.ablate(m, b, components="L1N10"), "no component 'L1N10'.*L0N0 to L1N9"),
        (lambda m, b: hw.ablate(m, b, components="L2N0"), "no component 'L2N0'"),
        (lambda m, b: hw.ablate(m, b, components="L1.neurons,L0H0"), "L1.mlp is the layer's MLP"),
        (lambda m, b: hw.ablate(m, b, components="neurons", metric=lambda x, _: x[:, 0].argmax(1)), "no gradient"),
        (lambda m, b: hw.ablate(m, b, components="neurons", screen=0), "at least 1"),
        (lambda m, b: hw.ablate(random_model(d_mlp=0), b, components="neurons"), "attention-only"),
        (lambda m, b: hw.patch(m, b, components="neurons", by_position=True), "rank them first"),
        (lambda m, b: hw.measure(m, b, hw.Edit("L0N1", hw.Add(torch.ones(10)))), "L0N1 has one feature"),
        (lambda m, b: hw.check_circuit(m, b, ["L0N1"]), "L0N1"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(hw.InputError, match=message):
        call(*small())


def test_a_mixture_of_experts_is_refused_even_if_its_experts_are_as_wide_as_the_stream(tmp_path):
    zoo.original(zoo.config("mixtral", num_local_experts=3, intermediate_size=zoo.WIDTH)).save_pretrained(tmp_path)
    model, batch = hw.load_pretrained(tmp_path), hw.Batch.from_tokens([[3, 4], [5, 6]], [7, 8])
    with pytest.raises(hw.InputError, match="mixture of experts"):
        hw.ablate(model, batch, components="neurons", method="zero")
    with pytest.raises(hw.InputError, match="mixture of experts"):
        hw.activations(model, batch, "L0N1")


@pytest.mark.parametrize("analysis", [hw.ablate, hw.patch])
def test_on_another_device(analysis):
    model, batch = small()
    expected = analysis(model, batch, components="neurons", screen=3).tables
    with torch.no_grad() if torch.cuda.is_available() else pretend_gpu():
        found = analysis(model.to("cuda"), batch, components="neurons", screen=3).tables
        assert len(hw.ablate(model, batch, groups="L0N1,L0N2").to_frame()) == 1
    for name, table in expected.items():
        pd.testing.assert_frame_equal(found[name], table, atol=1e-4)


@pytest.mark.slow
def test_the_command_and_a_neuron_in_its_report(family, browser, tmp_path):
    arguments = [str(family("gpt2").folder), "--data", "ioi", "--examples", "8", "--components", "neurons"]
    assert command_lines.command("ablate")([*arguments, "--out", str(tmp_path)]) == 0
    scores = hw.Scores.load(tmp_path)
    (name,), unmeasured = scores.top(1), scores.tables["estimates"].query("measured.isna()").component.iloc[0]
    with browsing.opened(browser, tmp_path / "report.html") as page:
        browsing.draw_all(page)
        assert page.get_by_role("cell", name=unmeasured, exact=True).count() == 1
        page.get_by_role("button", name=unmeasured, exact=True).click()
        assert page.locator("#inspector h3").all_text_contents() == ["Not measured"]
        page.get_by_role("button", name=name, exact=True).first.click()
        page.locator("#inspector h3", has_text="Promoted tokens").wait_for()
        text = page.locator("#inspector").inner_text()
        assert visible(scores.tables["top-examples"].token[0]) in text and "It is largest on" in text
        browsing.click_through(page)
