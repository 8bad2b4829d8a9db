"""`hw.generate`, and metrics of generated text in `measure`, `ablate` and `knockout`."""

import browsing
import chats
import pandas as pd
import pytest
import torch
from command_lines import run

import headwise as hw
import tasks
from interp.measure import text_sweep
from interp.measure.generated import contains_answer
from interp.measure.journal import Journal
from interp.models.endings import end_tokens
from interp.models.opening import open_model
from interp.report.texts import differences

PROMPTS = [
    "Mary went to the",
    "Then John and Mary went to the store, and",
    "John gave",
    "When Tom and Kate got a drink",
]
ROWS = [{"clean": prompt, "answer": "Mary", "letter": letter} for prompt, letter in zip(PROMPTS, "aeio", strict=True)]
LETTERS = hw.Generated(lambda text, row: text.count(row["letter"]), max_tokens=5)


@pytest.fixture(scope="module")
def model(family):
    return family("llama").model


@pytest.fixture(scope="module")
def data(model):
    return hw.read_prompts(ROWS, model)


def assert_of_texts_under(edits, scores, model, data):
    """The result is what generating under each edit by itself gives."""

    def counts(texts):
        return pd.Series([text.count(row["letter"]) for text, row in zip(texts, ROWS, strict=True)])

    unedited = hw.generate(model, data, max_tokens=5)
    texts = scores.tables["texts"]
    for name, edit in edits.items():
        edited = hw.generate(model, data, edits=edit, max_tokens=5)
        own = texts[texts.component == name]
        assert (list(own.unedited_text), list(own.edited_text)) == (unedited, edited)
        assert scores[name] == pytest.approx((counts(unedited) - counts(edited)).mean())
    assert (texts.unedited_text != texts.edited_text).any()


def test_texts_are_hugging_faces(family, model):
    expected = []
    for prompt in PROMPTS:
        given = model.to_tokens(prompt)
        written = family("llama").original.generate(given, max_new_tokens=6)[0, given.shape[1] :]
        expected.append(model.tokenizer.decode(written, clean_up_tokenization_spaces=False))
    assert hw.generate(model, PROMPTS, max_tokens=6) == expected
    assert hw.generate(model, PROMPTS[0], max_tokens=6) == expected[:1]


def test_a_reply_ends_at_the_token_that_closes_a_turn(family, tmp_path):
    folder = chats.chat_model(family, tmp_path, chats.TEMPLATES["turns"].replace("</s>", "[MASK]"))
    model = hw.load_pretrained(folder)
    opened = open_model(model)
    assert end_tokens(opened, opened.codec) == [model.tokenizer.eos_token_id, model.tokenizer.mask_token_id]
    reply = hw.generate(model, [{"role": "user", "content": "Mary"}], max_tokens=3)
    assert reply == hw.generate(model, "Mary", chat=True, max_tokens=3) != [""]
    unembedding = opened.tensors()["unembed.W_U"]
    towards_the_end = hw.Add(1e4 * unembedding[:, model.tokenizer.mask_token_id])
    assert hw.generate(model, "Mary", chat=True, edits=hw.Edit("L1.resid_post", towards_the_end)) == [""]


def test_a_run_and_its_model_answer_alike(addition_run):
    prompts, trained = ["12+7", "491+112"], hw.load(addition_run)
    expected = tasks.generate(trained, prompts)
    assert hw.generate(addition_run, prompts) == hw.generate(trained.model, prompts) == expected
    assert hw.generate(trained, prompts, edits=hw.Edit("dec.L1.resid_post", hw.Scale(-1))) != expected


def test_an_edit_may_name_the_position_of_a_new_token(model):
    late = hw.Edit("L0.resid_post", hw.Scale(-1), positions=8)
    assert hw.generate(model, "John gave", edits=late, max_tokens=12) != hw.generate(model, "John gave", max_tokens=12)
    with pytest.raises(hw.InputError, match="no example has position 8"):
        hw.generate(model, "John gave", edits=late, max_tokens=2)
    with pytest.raises(hw.InputError, match="no example with position 20, so there is no mean"):
        hw.generate(model, PROMPTS, edits=hw.Edit("L0H0", hw.Mean(), positions=20))


@pytest.mark.parametrize("executor", ["engine", "hooks"])
def test_measure_takes_any_edits(model, data, executor, monkeypatch):
    monkeypatch.setattr(text_sweep, "_TEXTS_AT_ONCE", 9)
    reference = hw.read_prompts([{"clean": f"Tom {n} went" + " to" * n} for n in range(8)], model, generate=4)
    edits = {
        "nothing": hw.Edit("L0H0", hw.Scale(1.0)),
        "noise": hw.Edit("L0.mlp", hw.Noise(1.0), "generated"),
        "each": hw.Edit("L0.resid_post", hw.Add(torch.eye(4, 16) * 3)),
        "donor": hw.Edit("L1H2", hw.Resample(data[[1, 2, 3, 0]])),
        "pattern": hw.Edit("L1H1.pattern", hw.Mean(reference), "generated"),
    }
    assert_of_texts_under(edits, hw.measure(model, data, edits, metric=LETTERS, executor=executor), model, data)


def test_ablate_and_knockout(model, data):
    heads = ["L0H0", "L1H1", "L1H3"]
    ablated = hw.ablate(model, data, components=heads, method="zero", metric=LETTERS)
    assert_of_texts_under({head: hw.Edit(head, hw.Zero()) for head in heads}, ablated, model, data)
    cut = hw.knockout(model, data, queries="generated", keys=1, heads=heads, metric=LETTERS)
    edits = {head: hw.Edit(f"{head}.pattern", hw.Knockout(1), "generated") for head in heads}
    assert_of_texts_under(edits, cut, model, data)
    assert not cut.warnings
    at_last = hw.knockout(model, data, keys=1, heads="L0H0", metric=LETTERS)
    assert "cut from the position generated" in at_last.warnings[0]


def test_samples_are_paired(model, data):
    sampled = hw.Generated(len, max_tokens=4, temperature=1.0)
    texts = hw.measure(model, data, hw.Edit("L0H0", hw.Scale(1.0)), metric=sampled, seed=5).tables["texts"]
    expected = hw.generate(model, data, max_tokens=4, temperature=1.0, seed=5)
    assert list(texts.unedited_text) == list(texts.edited_text) == expected != hw.generate(model, data, max_tokens=4)


def test_a_few_unchanged_texts_do_not_show_that_an_edit_does_nothing(model, data, tmp_path):
    edits = [hw.Edit("L0H0", hw.Scale(1.0)), hw.Edit("L0.attn", hw.Zero())]
    hw.measure(model, data, edits, metric=hw.Generated(len, 3)).save(tmp_path)
    unchanged = hw.Scores.load(tmp_path).to_frame().iloc[0]
    assert unchanged.effect == 0 and unchanged.low < -1 and unchanged.high > 1


def test_resuming_keeps_the_texts_and_judges_them_anew(model, data, tmp_path, capsys):
    rubric = tmp_path / "rubric.txt"  # no hash of the function could know of it

    def judged(letter, tokens=4, journal=True):
        rubric.write_text(letter)
        saving = Journal(tmp_path / "progress", model)
        metric = hw.Generated(lambda text: text.count(rubric.read_text()), tokens)
        edit = hw.Edit("L0.attn", hw.Zero())
        scores = saving.run(lambda: hw.measure(saving.model if journal else model, data, edit, metric=metric))
        saving.save()
        return scores.tables["texts"]

    first, second = judged("e"), judged("a")
    assert "Continuing" in capsys.readouterr().err
    assert second.equals(judged("a", journal=False)) and not second.equals(first)
    assert judged("a", tokens=3).equals(judged("a", tokens=3, journal=False))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, d: hw.trace(m, d, metric=LETTERS), "only measure, ablate and knockout"),
        (lambda m, d: hw.prune_heads(m, d, metric="contains_answer"), "only measure, ablate and knockout"),
        (lambda m, d: hw.ablate(m, d, metric=LETTERS, screen=2), "no gradient to screen by"),
        (lambda m, d: hw.ablate(m, d, metric=LETTERS, by_token=True), "judges a text as a whole"),
        (lambda m, d: hw.ablate(m, d, metric=hw.Generated(lambda text: None, 1)), "must return True, False or"),
        (lambda m, d: hw.Generated(lambda: 1), r"must take \(text, row\)"),
        (lambda m, d: hw.Generated(len, max_tokens=0), "max_tokens must be"),
        (lambda m, d: hw.generate("gpt2", "Mary"), "load_pretrained"),
        (lambda m, d: hw.generate(m, d, top_p=0.9), "are for sampling"),
        (lambda m, d: hw.generate(m, d, temperature=1, beam=2), "does not sample"),
    ],
)
def test_what_cannot_be_done_is_refused(model, data, call, message):
    with pytest.raises(hw.InputError, match=message):
        call(model, data)


@pytest.mark.parametrize(
    ("answer", "holding", "lacking"),
    [
        (" Paris", "It is **paris**.", "A Parisian"),
        ("7", "17 or 7.", "17, 7.5, 0.7 or 7,000"),
        ("New York", "new\nYork's", "New Yorker"),
        ("東京", "首都は東京です", "京東"),
    ],
)
def test_an_answer_is_contained_as_whole_words(answer, holding, lacking):
    assert contains_answer(holding, {"answer": answer}) and not contains_answer(lacking, {"answer": answer})


def test_only_the_words_that_differ_are_marked():
    before, after = differences("She lives in Paris.\n", "She lives in <b>Rome.\n")
    assert [[text for text, marked in side.parts if marked] for side in (before, after)] == [["Paris"], ["<b>Rome"]]
    assert (str(before), str(after)) == ("She lives in Paris.\n", "She lives in <b>Rome.\n")


@pytest.mark.slow
def test_the_command_keeps_the_texts_and_shows_them(family, model, data, tmp_path, browser):
    first = hw.generate(model, data, max_tokens=5)
    file, out = tmp_path / "rows.csv", tmp_path / "out"
    pd.DataFrame({"clean": PROMPTS, "answer": first}).to_csv(file, index=False)
    flags = ["--data", file, "--metric", "contains_answer", "--max-tokens", 5, "--method", "zero", "--out", out]
    assert run("ablate", family("llama").folder, *flags, "--components", "L0H0,L1H1") == 0
    scores = hw.Scores.load(out)
    assert scores.baseline == 1 and scores["L0H0"] > 0
    assert list(scores.tables["texts"].unedited_text) == first * 2 and (out / "texts.csv").exists()
    scores.save(tmp_path / "again")
    with browsing.opened(browser, tmp_path / "again" / "report.html") as page:
        table = page.locator("figure", has_text="Texts under the edit “L0H0”")
        assert set(table.locator("td:nth-child(3)").all_text_contents()) == set(first)
        assert table.locator("mark.removed").count() and table.locator("mark.added").count()
