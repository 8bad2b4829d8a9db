import copy
import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from browsing import click_through, draw_all, opened
from chats import TEMPLATES, chat_model, turns
from command_lines import run
from models import random_batch, random_model
from plain_explain import Plain, largest_errors, passages
from playwright.sync_api import expect

import headwise as hw
from analyses.compare.brief import Brief
from analyses.compare.view import over_training, side_by_side
from analyses.explain.spans import sentences
from interp.models.opening import open_model

PROMPT = "When Mary and John went to the store, John gave a drink to"
CHAT = turns("Mary went. John gave a drink.\nWho went?", "Mary", "And <b>John?", system="Be brief.")


def eager(original):
    twin = copy.deepcopy(original)
    twin.set_attn_implementation("eager")
    return twin


def plain_of(loaded, answer, wrong=None):
    row = {"clean": PROMPT, "answer": answer} | ({"wrong": wrong} if wrong else {})
    batch = hw.read_prompts([row], loaded.model)
    prompt = batch.prompts[0].tolist()
    plain = Plain(eager(loaded.original), prompt, batch.answers[0].tolist(), wrong and batch.wrong[0].tolist())
    return plain, passages(loaded.model.tokenizer, prompt[: batch.begins_with_bos], 48)


@pytest.fixture(scope="module")
def why(family):
    return hw.explain(family("gpt2").model, PROMPT, answer=" Mary", screen=10)


@pytest.fixture(scope="module")
def chat(family, tmp_path_factory):
    folder = chat_model(family, tmp_path_factory.mktemp("chat"), TEMPLATES["turns"])
    model = hw.load_pretrained(folder)
    return folder, model, hw.explain(model, CHAT, generate=5, screen=5)


@pytest.mark.lens
@pytest.mark.parametrize(
    ("name", "answer", "wrong", "executor"),
    [
        ("gpt2", " Mary", " John", "engine"),
        ("neox", " Mary and John", None, "hooks"),
        ("llama", " Mary", " the store", "engine"),
    ],
)
def test_all_that_is_measured_equals_plain_hooks(family, name, answer, wrong, executor):
    found = hw.explain(family(name).model, PROMPT, answer=answer, wrong=wrong, screen=5, executor=executor)
    assert max(largest_errors(found, *plain_of(family(name), answer, wrong)).values()) < 1e-4
    assert found.to_frame().position.min() == 1 and found.to_frame().low.isna().all()
    if executor == "hooks":
        assert found.graph is None and any("the graph" in warning for warning in found.warnings)


def test_estimates_are_the_gradient_times_the_change_and_are_marked(family, why):
    plain, _ = plain_of(family("gpt2"), " Mary")
    seen = []
    with plain.reader("N", 0).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        logprob = plain.original(torch.tensor([plain.prompt])).logits[0, -1].log_softmax(0)[plain.answer[0]]
    expected = (seen[0] * torch.autograd.grad(logprob, seen[0])[0])[0].detach()
    table = why.neurons.to_frame()
    own = table[table.component.str.startswith("L0N")]
    neurons = own.component.str[3:].astype(int).tolist()
    assert own.estimate.tolist() == pytest.approx(expected[own.position.tolist(), neurons].tolist(), abs=1e-5)
    assert own.activation.tolist() == pytest.approx(seen[0][0, own.position.tolist(), neurons].tolist(), abs=1e-5)
    assert (table.effect == table.estimate)[~table.exact].all() and table.nlargest(8, "estimate").exact.all()
    assert len(why.heads.to_frame()) == 8 * (len(plain.prompt) - 1)
    assert len(why.to_frame()) == len(why.tokens.to_frame()) + table.exact.sum() + why.heads.to_frame().exact.sum()


def test_the_prediction_and_where_heads_look_are_the_models_own(family, why):
    plain, _ = plain_of(family("gpt2"), " Mary")
    with torch.no_grad():
        output = plain.original(torch.tensor([plain.prompt]), output_attentions=True)
    probabilities = output.logits[0, -1].softmax(0)
    assert why.predictions.probability.tolist() == pytest.approx(probabilities.topk(10).values.tolist(), abs=1e-6)
    rank = int((probabilities > probabilities[plain.answer[0]]).sum()) + 1
    assert why.finding.startswith(f"The answer \u201cMary\u201d is not the model's first choice. It has rank {rank} ")
    for row in why.heads.to_frame().query("exact").itertuples():
        pattern = output.attentions[int(row.component[1])][0, int(row.component[3]), row.position, 1:]
        assert row.attention == pytest.approx(float(pattern.max()), abs=1e-5)
        assert row.key_position == 1 + int(pattern.argmax())
        assert row.looks_at == family("gpt2").model.tokenizer.decode(plain.prompt[int(row.key_position)])
    own = hw.explain(family("gpt2").model, PROMPT, screen=0)
    assert own.baseline == pytest.approx(float(probabilities.max().log()), abs=1e-5) and own.heads is None
    assert own.finding.startswith("The model's first choice is") and own.warnings == []


def test_only_single_tokens_are_said_to_differ_by_their_logits(family):
    for wrong, measure in ((" John", "logit"), (" the store", "log-probability")):
        found = hw.explain(family("gpt2").model, PROMPT, answer=" Mary", wrong=wrong, screen=0)
        gap = plain_of(family("gpt2"), " Mary", wrong)[0].value()
        assert f"The answer's {measure} is {abs(gap):.3g} {'above' if gap > 0 else 'below'}" in found.finding
        assert "probability" not in found.tokens.finding


def test_a_first_word_that_is_never_hidden_is_named(family, why, chat):
    found = hw.explain(family("gpt2").model, "Mary and John went to", bos=False, screen=0)
    assert 0 not in set(found.tokens.to_frame().position)
    assert all("Nothing was tested at the first token, \u201cM" in part.finding for part in (found, found.tokens))
    assert "first token" not in why.finding + chat[2].finding


def test_a_reply_is_generated_and_each_sentence_hidden_from_each_of_its_tokens(family, chat):
    _, model, found = chat
    original = eager(family("llama", context=96).original)
    prompt = model.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=True)["input_ids"]
    reply = original.generate(torch.tensor([prompt]), max_new_tokens=5, do_sample=False)[0, len(prompt) :].tolist()
    table = found.tokens.to_frame()
    assert table.text.tolist() == ["Be brief.", "Mary went.", "John gave a drink.", "Who went?", "Mary", "And <b>John?"]
    assert table.role.tolist() == ["system", "user", "user", "user", "assistant", "user"]
    plain = Plain(original, prompt, reply)
    for row in table.itertuples():
        assert model.tokenizer.decode(prompt[row.position : row.stop]).strip() == row.text
        expected = plain.logprobs(reply) - plain.logprobs(reply, (row.position, row.stop))
        own = found.tokens.per_token.query("component == @row.component").effect
        assert own.tolist() == pytest.approx(expected.tolist(), abs=1e-4)
        assert row.effect == pytest.approx(own.sum(), abs=1e-5)
    by_turn = hw.explain(model, [*CHAT, {"role": "assistant", "content": "John"}], by="turn", screen=0)
    assert by_turn.tokens.to_frame().text.tolist() == [turn["content"] for turn in CHAT]
    assert by_turn.summary["about"]["answer"] == "John"


@pytest.mark.parametrize(
    "expected",
    [
        ["Dr. Lee paid 3.50 for it.", '"Why?" she asked.', "J. R. Hart knew!"],
        ["It is plan B.", "Take it, e.g. Today", "1. Wash", "2. Dry"],
        ["\u4ed6\u6765\u4e86\u3002", "\u597d\uff01"],
    ],
)
def test_sentences(expected):
    text = "".join(each + ("\n" if each[-1].isalpha() else " " * each.isascii()) for each in expected)
    assert [text[start:stop] for start, stop in sentences(text)] == expected


def test_a_hybrid_has_heads_where_it_attends_and_says_what_hiding_misses():
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    layers = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "block_multiple_of": 4}
    config = transformers.AutoConfig.for_model("lfm2", vocab_size=24, initializer_range=0.3, **shape, **layers)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    reference = torch.randint(24, (3, 6), generator=torch.Generator().manual_seed(0))
    found = hw.explain(model, "3 4 5 6 7", answer=9, reference=hw.Batch.from_tokens(reference, 0), screen=3)
    assert set(found.heads.to_frame().component) == {"L1H0", "L1H1"} and "Only attention" in found.tokens.finding
    plain = Plain(model, [3, 4, 5, 6, 7], [9])
    means = plain.means(reference.tolist(), [1])
    for row in found.to_frame().query("not component.str.startswith('token')").itertuples():
        assert row.effect == pytest.approx(plain.value() - plain.replaced(row.component, row.position, means), abs=1e-4)


def test_a_tasks_run_has_its_whole_answer_explained(addition_run):
    trained = hw.load(addition_run)
    found = hw.explain(trained, "491+112", screen=3)
    assert found.summary["about"]["answer"] == hw.generate(trained, ["491+112"])[0]
    table = found.tokens.to_frame()
    assert "".join(table.text) == "491+112"
    data = hw.read_prompts([{"clean": "491+112", "answer": found.summary["about"]["answer"]}], trained.model)
    cuts = [
        hw.Edit("enc.L0.pattern,enc.L1.pattern", hw.Knockout(0), range(1, 7)),
        hw.Edit("cross.L0.pattern,cross.L1.pattern", hw.Knockout(0)),
    ]
    expected = hw.measure(trained.model, data, {"cut": cuts}, metric="logprob", executor="hooks")["cut"]
    assert table.effect[0] == pytest.approx(expected, abs=1e-5)
    assert {name.split(".")[0] for name in found.heads.to_frame().component} == {"enc", "dec", "cross"}
    assert "after an error" not in hw.Report("Sum", found).html()


@pytest.mark.parametrize(("name", "prompt"), [("bert", "Mary and [MASK] went"), ("t5", "Mary and John")])
def test_encoders_are_explained_too(family, name, prompt):
    found = hw.explain(family(name).model, prompt, generate=2, screen=2)
    assert found.heads.to_frame().query("exact").effect.any() and len(found.lens)
    assert found.tokens.to_frame().effect.all() if found.tokens else "the tokens, since" in found.warnings[0]
    assert "after an error" not in hw.Report(name, found).html()


def test_a_classifiers_lens_ends_at_its_pooled_output():
    model = random_model(architecture="classifier", d_vocab_out=5, d_mlp=0)
    data = random_batch(open_model(model).config, rows=4, ragged=False)
    last_cells = []
    for row in range(4):
        found = hw.explain(model, data[row], screen=0)
        pooled = hw.lens(model, data[row])
        (sentence,) = (view.text for view in found.views if view.title == "Where the answer appears")
        assert pooled.finding.startswith(sentence.partition(" That is")[0])
        assert pooled.tables["examples"].final_rank[0] == found.tables["answer"]["rank"][0]
        last_cells.append(found.lens.answer_rank.iloc[-1] == found.tables["answer"]["rank"][0])
    assert not all(last_cells)


def test_the_finding_names_a_larger_effect_against_the_answer(family):
    model = family("gpt2").model
    options = [{"answer": " Mary", "wrong": " John"}, {"answer": " John", "wrong": " Mary"}]
    both = [hw.explain(model, PROMPT, screen=0, **pair) for pair in options]
    supported, opposed = sorted(both, key=lambda found: -found.to_frame().effect[0])
    assert f"It rises by {supported.to_frame().effect[0]:.3g} without the token" in opposed.finding
    assert "It rises" not in supported.finding


def test_what_a_model_lacks_is_left_out_with_its_reason():
    model = random_model(d_mlp=0)
    found = hw.explain(
        model, random_batch(hw.Config(d_model=8, n_layers=1, n_heads=1, d_head=4, n_ctx=6, d_vocab=11))[0]
    )
    assert found.neurons is None and found.graph is None and "attention-only" in found.warnings[0]
    alone = hw.explain(model, "3")
    assert alone.tokens is None and set(alone.heads.to_frame().position) == {0} and "no token between" in str(alone)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (" \n", {}, "the prompt is empty"),
        ("Mary " * 60, {}, "^the prompt is longer than the model's context of 48"),
        (["a", "b"], {}, "takes one prompt"),
        (PROMPT, {"answer": ""}, "not empty"),
        (PROMPT, {"answer": " Mary", "wrong": " Mary"}, "the same"),
        (PROMPT, {"answer": " Mary", "generate": 3}, "leave out generate=3"),
        (PROMPT, {"by": "word"}, "choose from token, sentence, turn"),
        (PROMPT, {"by": "turn"}, "no turns"),
        (CHAT, {}, "chat template"),
    ],
)
def test_bad_input_is_named(family, prompt, options, message):
    with pytest.raises(hw.InputError, match=message):
        hw.explain(family("gpt2").model, prompt, **options)


def test_the_command_saves_what_loads_whole(chat, tmp_path, capsys):
    folder, _, found = chat
    (file := tmp_path / "chat.json").write_text(json.dumps({"messages": CHAT}, indent=1), "utf-8-sig")
    options = ["--generate", 5, "--screen", 5, "--by", "sentence", "--out", tmp_path / "out"]
    assert run("explain", folder, "--messages", file, *options) == 0
    assert found.finding in capsys.readouterr().out
    loaded = hw.Explanation.load(tmp_path / "out")
    for name in ("tokens", "heads", "neurons"):
        pd.testing.assert_frame_equal(getattr(loaded, name).to_frame(), getattr(found, name).to_frame())
        assert getattr(loaded, name).finding == getattr(found, name).finding
    for ours, theirs in zip(loaded.views, found.views, strict=True):
        assert ours.title == theirs.title
        if hasattr(ours, "limits"):
            np.testing.assert_equal(vars(ours), vars(theirs))
    assert run("explain", folder) == run("explain", folder, "--text", "a", "--data", "ioi") == 2


def test_checkpoints_are_compared_without_intervals_and_unequal_answers_are_named(family):
    model = family("gpt2").model
    for answers in ((" Mary", " Mary"), (" Mary", " John")):
        results = [hw.explain(model, PROMPT, answer=answer, screen=0) for answer in answers]
        briefs = [Brief.of(f"step-{step}", step, [result]) for step, result in enumerate(results)]
        top = results[-1].to_frame().iloc[0]
        for compared in (over_training(briefs), side_by_side(briefs, "model")):
            assert f"is {top.effect:.3g}, that of {top.component}." in compared.finding
            captions = [getattr(view, "caption", "") for view in compared.views]
            assert not re.search("interval|lear", " ".join([compared.finding, *captions]))
            assert any("different answers" in text for text in compared.warnings) == (answers[0] != answers[1])


@pytest.mark.slow
def test_the_page_follows_a_word_of_the_reply_and_a_head_at_a_position(chat, browser, tmp_path):
    found = hw.explain(chat[1], [*CHAT, {"role": "assistant", "content": "John went too."}], screen=5)
    with opened(browser, found.save(tmp_path / "why.html"), viewport={"width": 390, "height": 800}) as page:
        draw_all(page)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        prompt = page.locator("figure.shaded", has_text="shaded by what")
        (view,) = (view for view in found.views if view.title.startswith("The prompt, shaded"))
        position = found.tokens.to_frame().position[2]
        for row in (2, 0):
            prompt.locator(".choices button").nth(row).click()
            prompt.locator(f"[data-place='{position}'] rect").hover()
            assert float(page.locator("#tip").inner_text().split(": ")[1]) == pytest.approx(
                view.values[row, position], rel=1e-3
            )
        assert view.values[1:, position].sum() == pytest.approx(found.tokens["sentence 3"], abs=1e-5)
        heads = found.heads.to_frame().query("exact").reset_index()
        again = heads[heads.component.duplicated()].iloc[0]
        page.locator("figure.table", has_text="Measured heads").locator("td button").nth(int(again.name)).click()
        expect(page.locator("#inspector h3").first).to_contain_text(f"{again.component} at {again.position},")
        expect(page.locator("#inspector svg")).to_contain_text("And <b>John?")


@pytest.mark.slow
def test_every_control_and_export_of_the_page_works(chat, browser, tmp_path):
    with opened(browser, chat[2].save(tmp_path / "why.html")) as page:
        click_through(page)
        page.locator("figure.shaded input").first.check()
        expect(page.locator(".colored-tokens")).to_contain_text("<b>")


@pytest.mark.slow
def test_gpt2_has_a_name_mover_that_looks_at_the_name():
    found = hw.explain(hw.load_pretrained("gpt2"), PROMPT, screen=20)
    mover = found.heads.to_frame().query("component == 'L9H9' and position == 14").iloc[0]
    assert mover.exact and mover.effect > 0.1 and mover.looks_at == " Mary" and mover.attention > 0.5
    assert "L9H9 writes most" in found.heads.finding and found.tokens.top(1) == ["token 2"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models_equal_plain_hooks(name):
    """In float32, two of Hugging Face's own ways to compute pythia-70m's attention differ by 1e-2."""
    dtype = torch.float64 if "pythia" in name else torch.float32
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    model = original if "pythia" in name else hw.load_pretrained(name)
    found = hw.explain(model, "The capital of France is", answer=" Paris", screen=3)
    batch = hw.read_prompts([{"clean": "The capital of France is", "answer": " Paris"}], model)
    plain = Plain(original, batch.prompts[0].tolist(), batch.answers[0].tolist())
    reference = passages(transformers.AutoTokenizer.from_pretrained(name), plain.prompt[: batch.begins_with_bos], 99)
    assert max(largest_errors(found, plain, reference).values()) < 1e-4


def test_of_several_right_answers_the_first_is_explained_throughout(family, why):
    model = family("gpt2").model
    batch = hw.read_prompts([{"clean": PROMPT, "answer": [" Mary", " John"]}], model)
    found = hw.explain(model, batch, screen=10)
    pd.testing.assert_frame_equal(found.to_frame(), why.to_frame())
    assert any("uses the first alone" in text for text in found.warnings)
