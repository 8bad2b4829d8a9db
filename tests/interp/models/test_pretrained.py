"""Real models, which are downloaded, against what has been published of them."""

import json

import command_lines
import pandas as pd
import pytest
import torch
import transformers
from browsing import click_through, opened
from families import logprobs

import interp
from analyses.ablate import ablate, ablate_heads
from analyses.attention import attention, attention_patterns
from analyses.attribute import attribute
from analyses.circuit import check_circuit
from analyses.patch import patch
from benchmarks.peers import Peer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def gpt2():
    return interp.load_pretrained("gpt2")


def test_the_report_tells_the_published_story_of_ioi(tmp_path, browser):
    assert command_lines.command("report")(["gpt2", "--data", "ioi", "--out", str(tmp_path)]) == 0
    direct, paths = (
        pd.read_csv(tmp_path / f"{name}.csv", index_col=0).effect for name in ("attribution", "path-patching")
    )
    assert set(direct.nlargest(3).index) == {"L9H6", "L9H9", "L10H0"}
    assert set(direct.nsmallest(2).index) == {"L10H7", "L11H10"}
    assert set(paths.nlargest(4).index) == {"L7H3", "L7H9", "L8H6", "L8H10"}
    assert json.loads((tmp_path / "summary.json").read_text())["executor"] == "engine"
    assert (tmp_path / "report.html").stat().st_size <= 10_000_000
    with opened(browser, tmp_path / "report.html") as page:
        click_through(page)


def test_the_five_induction_heads_are_among_the_top_eight(gpt2):
    scores = attention(gpt2, interp.load_dataset("induction", gpt2))
    assert {"L5H1", "L5H5", "L6H9", "L7H2", "L7H10"} <= set(scores.top(8))


@torch.no_grad()
def test_gpt2_equals_a_hook_loop_and_transformer_lenss_patching(gpt2, ioi_file):
    batch, places = interp.read_prompts(ioi_file, gpt2), [(0, 1), (5, 5), (9, 9), (11, 10)]
    peer, names = Peer("gpt2", gpt2, batch), [f"L{layer}H{head}" for layer, head in places]
    ablated, patched = ablate_heads(gpt2, batch, heads=names), patch(gpt2, batch, components=names)
    assert ablated.to_frame().ablated.tolist() == pytest.approx(peer.ablate_heads(places), abs=1e-4)
    assert patched.to_frame().patched.tolist() == pytest.approx(peer.patch_heads(places), abs=1e-4)


def test_one_longer_row_does_not_change_the_mean_at_a_position(gpt2, ioi_file, tmp_path):
    table, found = pd.read_csv(ioi_file), []
    for start in ("", "Then, "):
        copy = table[:1].assign(clean=start + table.clean[0], corrupt=start + table.corrupt[0])
        pd.concat([table, copy]).to_csv(tmp_path / "nine.csv", index=False)
        scores = ablate(gpt2, interp.read_prompts(tmp_path / "nine.csv", gpt2), components="L0.mlp", positions=[-1])
        found.append((scores["L0.mlp"], scores.summary["mean"]))
    assert found == [(pytest.approx(0.004, abs=0.02), "at each chosen position")] * 2


def test_the_negative_name_mover_is_opposing(gpt2, ioi_file):
    scores = ablate_heads(gpt2, interp.read_prompts(ioi_file, gpt2), heads="L10H7")
    assert scores.to_frame()["class"].tolist() == ["opposing"] and "works against the answer" in scores.finding


def test_patterns_that_overflow_in_float16_are_refused(ioi_file):
    model = interp.load_pretrained("EleutherAI/pythia-70m")
    data = interp.read_prompts(ioi_file, model)
    with pytest.raises(interp.InputError, match=r"not finite.*float32"):
        attention_patterns(model.to(torch.float16), data)


def test_greater_than_is_the_difference_of_probabilities(gpt2):
    batch, expected = interp.load_dataset("greater-than", gpt2, examples=6), []
    years = [gpt2.tokenizer.convert_tokens_to_ids(f"{year:02}") for year in range(100)]
    for row in range(len(batch)):
        start = int(batch.codec.show(batch[row].prompts[0].tolist()).split()[-5][2:])
        chances = gpt2(batch[row].prompts[:, : int((batch.prompts[row] >= 0).sum())])[0, -1].softmax(0)[years]
        expected.append((chances[start + 1 :].sum() - chances[: start + 1].sum()).item())
    tested = check_circuit(gpt2, batch, "L5H1,L5H5,L6H9,L7H10,L8H8,L8H11,L9H1")
    assert tested.baseline == pytest.approx(sum(expected) / 6, abs=1e-4)
    assert tested.summary["corrupt"] < 0 < 0.6 < tested.baseline


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        "EleutherAI/pythia-70m",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "EleutherAI/gpt-neo-125m",
        "google-t5/t5-small",
    ],
)
def test_a_real_model_of_each_family(name, ioi_file):
    """The reference is in float64: in float32, Hugging Face's own value for Pythia is off by up to 1e-3."""
    model, seq2seq = interp.load_pretrained(name), "t5" in name
    loader = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    original, batch = loader.from_pretrained(name, dtype=torch.float64), interp.read_prompts(ioi_file, model)[:2]
    expected = float(logprobs(original, batch).mean())
    rounding = 1e-2 if "pythia" in name else 1e-3  # its logits are near 1,000, where float32 steps by 1e-4
    for dtype, tolerance in ((torch.float32, rounding), (torch.float64, 1e-5)):
        scores = ablate_heads(model.to(dtype), batch, heads="dec.L2H1" if seq2seq else "L2H1", metric="logprob")
        assert scores.summary["executor"] == ("hooks" if seq2seq else "engine"), scores.summary["executor_reason"]
        assert scores.baseline == pytest.approx(expected, abs=tolerance)
        parts = attribute(model, batch, total=False)
        assert parts.to_frame().effect.sum() == pytest.approx(parts.baseline, abs=tolerance)


@pytest.mark.parametrize(
    ("name", "text", "head", "projection"),
    [
        (
            "google-t5/t5-small",
            "translate English to German: The house",
            "cross.L4H1",
            "decoder.block.4.layer.1.EncDecAttention.o",
        ),
        (
            "google-bert/bert-base-uncased",
            "Paris is the capital of [MASK].",
            "L10H1",
            "bert.encoder.layer.10.attention.output.dense",
        ),
    ],
)
def test_a_real_head_on_hooks(name, text, head, projection):
    model, seq2seq = interp.load_pretrained(name), "t5" in name
    batch = interp.read_prompts([{"clean": text, "answer": "Das" if seq2seq else "france"}], model)
    found = ablate_heads(model, batch, heads=head, method="zero", metric="logprob")
    loader = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForMaskedLM
    original = loader.from_pretrained(name)

    def logprob():
        if seq2seq:
            return float(logprobs(original, batch).mean())
        return original(batch.prompts).logits[0, -3].log_softmax(0)[batch.answers.item()].item()

    before = logprob()
    original.get_submodule(projection).register_forward_pre_hook(
        lambda _, z: z[0].index_fill(2, torch.arange(64, 128), 0)
    )
    assert found[head] == pytest.approx(before - logprob(), abs=1e-4) != 0
