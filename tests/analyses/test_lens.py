"""The logit lens against plain Hugging Face hooks."""

import browsing
import families
import numpy as np
import pytest
import torch
import transformers
import zoo
import zoo_table
from models import random_batch, random_model

import headwise as hw
from analyses.common.lens_views import ranks_sentence
from analyses.lens.view import LensView
from interp.backends.choice import choose_backend
from interp.measure import lens as reading
from interp.measure.lens import prompt_lens
from interp.models.opening import open_model
from interp.models.tokens import unpadded
from interp.results.effects import Effects


def plain_logprobs(original, tokens):
    """`[depth, position, token]`: the model's own output, with its last block's replaced by an earlier stream."""
    blocks = zoo.Reference(original).blocks
    streams = []

    def first(output):
        return output[0] if isinstance(output, tuple) else output

    def logprobs():
        return original(torch.tensor([tokens]), use_cache=False).logits[0].double().log_softmax(1)

    with torch.no_grad():
        handles = [blocks[0].register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0]))]
        handles += [block.register_forward_hook(lambda _, __, out: streams.append(first(out))) for block in blocks]
        logprobs()
        for handle in handles:
            handle.remove()
        found = []
        for x in streams:
            with blocks[-1].register_forward_hook(lambda _, __, out, x=x: (x, *out[1:]) if type(out) is tuple else x):
                found.append(logprobs())
    return torch.stack(found)


def check_prompt(model, original, batch, executor, rtol=0):
    prompt, answer = unpadded(batch.prompts[0]), unpadded(batch.answers[0])
    expected = plain_logprobs(original, prompt + answer[:-1])
    due = torch.tensor([answer[0]] * (len(prompt) - 1) + answer)
    own = expected[:, torch.arange(len(due)), due]
    found = prompt_lens(choose_backend(model, batch, executor), batch)
    assert list(found) == ["component", "position", "token", "probability", "answer_rank", "answer_logprob"]
    assert found.position.tolist() == list(range(len(due))) * len(expected)
    assert found.token.tolist() == [batch.codec.label(token) for token in expected.argmax(2).flatten().tolist()]
    assert np.allclose(found.probability, expected.amax(2).exp().flatten(), rtol=0, atol=1e-4)
    assert np.allclose(found.answer_logprob, own.flatten(), rtol=rtol, atol=1e-4)
    margin = 1e-4 + rtol * own.abs()
    least, most = ((expected > (own + slack)[..., None]).sum(2).flatten().numpy() for slack in (margin, -margin))
    assert ((least < found.answer_rank) & (found.answer_rank <= most)).all()


@pytest.mark.lens
@pytest.mark.parametrize(
    ("name", "executor"),
    [("gpt2", "engine"), ("gpt2", "hooks"), ("gemma2-capped", "engine"), ("granite-scaled-stream", "auto")],
)
def test_one_prompt_equals_plain_hooks(name, executor, monkeypatch):
    kind, switches, _ = zoo_table.TABLE[name]
    original = zoo.original(zoo.config(kind, **switches | ({"logits_scaling": 3.0} if kind == "granite" else {})))
    for limit in ("_LOGITS", "_LOGITS_OF_A_PASS"):
        monkeypatch.setattr(reading, limit, 4 * zoo.VOCABULARY)
    check_prompt(original, original, hw.Batch.from_tokens([zoo_table.CLEAN[1]], [[5, 9, 7]]), executor)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models_equal_plain_hooks(name):
    model = hw.load_pretrained(name)
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if "pythia" in name:  # in float32, even Hugging Face's eager and sdpa attention differ by 0.02 on it
        model = original.double()
        model.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = hw.read_prompts([{"clean": "The iPhone is a product developed by", "answer": "Apple"}], model)
    for executor in ("engine", "hooks"):  # SmolLM2's log-probabilities reach -130, where float32 rounds by over 1e-4
        check_prompt(model, original, batch, executor, rtol=5e-5 if "Smol" in name else 0)


def test_a_data_set_equals_plain_hooks_with_answers_of_several_tokens(family):
    tiny = family("llama")
    answers, wrong = [[5, 9], [7], [3, 4, 6], [8]], [[6], [9, 9], [3, 5], [11]]
    batch = hw.Batch.from_tokens(zoo_table.CLEAN, answers, wrong=wrong)

    def scored(prompt, answer):
        logprobs = plain_logprobs(tiny.original, prompt + answer[:-1])[:, len(prompt) - 1 :]
        own = logprobs[:, range(len(answer)), answer]
        return own.sum(1), (logprobs > own[..., None]).sum(2).amax(1) + 1

    right, ranks = map(torch.stack, zip(*map(scored, zoo_table.CLEAN, answers), strict=True))
    other = torch.stack([value for value, _ in map(scored, zoo_table.CLEAN, wrong)])
    scores = hw.lens(tiny.model, batch)
    assert np.allclose(scores.effects.values, (right - other).T, atol=1e-4)
    assert scores.to_frame().low.notna().all()
    assert scores.tables["ranks"].median_rank.tolist() == np.median(ranks, 0).tolist()
    assert scores.tables["examples"].final_rank.tolist() == ranks[:, -1].tolist()
    assert scores.top(1) == [f"L{int((right - other).mean(0).diff().argmax())}.resid_post"]


@pytest.mark.parametrize(
    "fields", [{"architecture": "encoder-decoder"}, {"architecture": "classifier", "d_vocab_out": 2}]
)
def test_the_last_depth_is_the_output(fields):
    model = random_model(**fields)
    batch = random_batch(open_model(model).config)
    scores = hw.lens(model, batch, metric="logprob")
    unedited = hw.measure(model, batch, {"nothing": []}, metric="logprob")
    assert np.allclose(scores.effects.values[-1], unedited.effects.baseline, atol=1e-5)
    assert not any("Left out" in text for text in [*scores.warnings, scores.finding])
    assert hw.lens(model, batch, metric="kl").to_frame().effect.iloc[-1] == pytest.approx(0, abs=1e-6)


def test_the_finding_names_a_layer_that_undoes_the_answer():
    values = np.array([[-9.0], [-1.0], [-3.0]]) + np.random.default_rng(0).normal(0, 0.01, (3, 12))
    effects = Effects.of(values, ["embed", "L0.resid_post", "L1.resid_post"])
    view = LensView(label="logprob", sign=1, on_top=None, ranks_of_first=[], read=[], own_answers=False)
    finding = hw.Scores("Lens", effects.means(), effects, view, {"metric": "logprob"}).finding
    assert "Layer 0 raises it by 8" in finding and "Layer 1 lowers it, by 2" in finding


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        ([9, 4, 1, 1], "becomes the top token after layer 1, and stays so; one layer earlier its rank is 4."),
        (
            [1, 4, 2, 1],
            "after layer 2, the last; one layer earlier its rank is 2. It is also on top at the embeddings.",
        ),
        ([9, 1, 1, 3], "is last the top token after layer 1, and ends with rank 3."),
        ([9, 2, 5, 3], "never the top token; it comes nearest after layer 0, with rank 2, and ends with rank 3."),
        ([9, 2, 5, 2], "it comes nearest at the output, with rank 2."),
        ([1, 1, 1, 1], "at every depth, from the embeddings on."),
    ],
)
def test_the_sentence_follows_the_ranks(ranks, words):
    assert ranks_sentence(["embed", *(f"L{n}.resid_post" for n in range(3))], ranks, " a").endswith(words)


@pytest.mark.slow
def test_a_text_is_drawn_saved_and_loaded(family, browser, tmp_path):
    tiny = family("gpt2")
    text = "Mary and John </script> went to the store and John gave the book to"
    scores = hw.lens(tiny.model, text)
    table = scores.tables["first-example"]
    tokens = [0, *families.tokenizer().encode(text)]
    assert table.answer_rank.iloc[-1] == 1
    assert scores.baseline == pytest.approx(float(plain_logprobs(tiny.original, tokens)[-1, -1].max()), abs=1e-4)
    scores.save(tmp_path / "first")
    loaded = hw.Scores.load(tmp_path / "first")
    assert loaded.views[0].texts == scores.views[0].texts
    assert loaded.figures["Logit lens"].data[0].text[-1][-1].endswith("<br>#1")
    loaded.save(tmp_path / "again")
    with browsing.opened(browser, tmp_path / "again" / "report.html", viewport={"width": 390, "height": 800}) as page:
        browsing.draw_all(page)
        assert page.locator("figure.map .cells text").all_text_contents()[1::2] == [f"#{n}" for n in table.answer_rank]
        page.locator("figure.map .cells rect").last.hover()
        assert "the answer has rank 1 " in page.locator("#tip").text_content()
        assert page.locator("figure.map .y-labels").bounding_box()["x"] > 0  # though the map has scrolled to its end
        assert browsing.overprinted(page) == []
