"""Where several answers are right, each metric is of any of them. The reference is Hugging Face's forward pass."""

from dataclasses import replace

import pytest
import torch

import headwise as hw
from headwise import InputError
from interp.backends.choice import choose_backend
from interp.measure.generated import contains_answer
from interp.measure.lens import lens_scores
from interp.measure.metrics import LOGPROB

ROWS = [
    {"clean": "Tom gave to", "corrupt": "Sam gave to", "answer": [" Mary", " Kate and Sam", " a"], "wrong": " Tom"},
    {"clean": "When Mary went to the", "corrupt": "When Kate went to the", "answer": [" park"], "wrong": " a pen"},
    {"clean": "Sam took", "corrupt": "Tom took", "answer": [" a pen", " a", " a", " the park"], "wrong": " Mary"},
    {"clean": "So Tom", "corrupt": "So Sam", "answer": [" gave to", " went to", " took a"], "wrong": " gave a"},
]
DISTINCT = [[" Mary", " Kate and Sam", " a"], [" park"], [" a", " the park"], [" gave to", " went to", " took a"]]
"""An answer that continues another is part of that one's probability."""


@pytest.fixture
def made(family):
    return family("gpt2")


def read(made, rows=ROWS):
    return hw.read_prompts(rows, made.model, unequal="keep")


@torch.no_grad()
def plain(made, prompt, answer):
    """The answer's log-probability, whether it is the greedy one, and its length."""
    tokens = made.model.tokenizer.encode(answer, add_special_tokens=False)
    prompt = prompt[prompt >= 0].tolist()
    logits = made.original(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    logprob = logits.log_softmax(1)[range(len(tokens)), tokens].sum()
    return float(logprob), logits.argmax(1).tolist() == tokens, len(tokens)


def expected(made, batch, metric):
    values = []
    for prompt, answers, row in zip(batch.prompts, DISTINCT, ROWS, strict=True):
        logprobs, greedy, sizes = zip(*(plain(made, prompt, answer) for answer in answers), strict=True)
        total = torch.tensor(logprobs).logsumexp(0)
        lead = total - plain(made, prompt, row["wrong"])[0]
        of_row = {"logprob": total, "prob": total.exp(), "loss": -total / sizes[0], "accuracy": any(greedy)}
        values.append(float((of_row | {"logit_diff": lead, "pair_accuracy": lead > 0})[metric]))
    return torch.tensor(values)


@pytest.mark.parametrize("executor", ["engine", "hooks"])
@pytest.mark.parametrize("metric", ["logprob", "prob", "loss", "logit_diff", "pair_accuracy"])
def test_an_ablation_equals_plain_hooks(made, metric, executor):
    batch = read(made)
    scores = hw.ablate(made.model, batch, components="L0.mlp", method="zero", metric=metric, executor=executor)
    before = expected(made, batch, metric)
    with made.original.transformer.h[0].mlp.register_forward_hook(lambda _, __, out: out * 0):
        after = expected(made, batch, metric)
    assert scores.baseline == pytest.approx(float(before.mean()), rel=1e-3)
    assert scores.per_example.effect.tolist() == pytest.approx(
        (before - after).tolist(), rel=1e-2, abs=1e-8 if metric == "prob" else 1e-5
    )


def test_any_answer_that_the_model_writes_is_accurate(made):
    batch = read(made)[0]
    first = hw.read_prompts([{"clean": "Tom gave to"}], made.model, generate=2).answers
    both = hw.Batch(batch.prompts, batch.answers, other_answers=(first,), codec=batch.codec)
    edits = {"none": hw.Edit("L0H0", hw.Scale(1.0))}
    assert [hw.measure(made.model, each, edits, metric="accuracy").baseline for each in (batch, both)] == [0, 1]
    ranks = [lens_scores(choose_backend(made.model, each), each, LOGPROB)[2, -1, 0] for each in (batch, both)]
    assert ranks[0] > 1 and ranks[1] == 1


@pytest.mark.parametrize("executor", ["engine", "hooks"])
def test_patching_the_embeddings_restores_the_clean_run(made, executor):
    batch = hw.read_prompts([{**row, "corrupt": row["clean"]} for row in ROWS], made.model)
    batch = replace(batch, corrupt=batch.prompts.where(torch.arange(batch.prompts.shape[1]) != 1, 5))
    scores = hw.patch(made.model, batch, components="L0.resid_pre", site="resid_pre", positions=1, executor=executor)
    assert scores.baseline == pytest.approx(float(expected(made, batch, "logit_diff").mean()), abs=1e-4)
    assert scores["L0.resid_pre"] == pytest.approx(1, abs=1e-3)
    nothing = hw.check_circuit(made.model, batch, hw.Circuit([]))
    assert nothing.baseline == pytest.approx(scores.baseline, abs=1e-4)


def test_a_screen_finds_what_a_full_sweep_does(made):
    batch = read(made)
    full = hw.ablate_heads(made.model, batch, metric="logprob")
    screened = hw.ablate_heads(made.model, batch, metric="logprob", screen=2)
    assert screened.top(1) == full.top(1) and screened[full.top(1)[0]] == pytest.approx(full[full.top(1)[0]], abs=1e-4)


def test_a_text_may_hold_any_answer(made):
    row = read(made).to_frame().to_dict("records")[0]
    assert contains_answer("to Kate and Sam.", row) and not contains_answer("to Kate", row)


def test_what_takes_one_answer_says_so(made):
    batch = read(made)
    assert "attribution uses the first alone" in str(hw.attribute(made.model, batch[0], total=False).warnings)
    with pytest.raises(InputError, match="needs one answer a row"):
        hw.ablate_heads(made.model, batch, by_token=True)
    with pytest.raises(InputError, match="is one of the right answers"):
        read(made, [{**ROWS[0], "wrong": " a"}])
