"""Text to ids: the model is fed the text that the user typed, as its own tokenizer writes it."""

import functools

import families
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tiny_tokenizers import SPACING, ids, saved, tokenizer

from analyses.ablate import ablate_heads
from interp import InputError
from interp.data.reading import read_example
from interp.models.text import TokenizerCodec


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @functools.cache
    def make(family, kind, template=None, **names):
        words = tokenizer(kind, template, **names)
        return saved(tmp_path_factory.mktemp(family), families.original(family, len(words), 96), words)

    return make


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_the_ids_spell_the_joined_text(made, read, kind):
    llama = made("llama", kind, "<s> $A")
    batch = read(llama.model, *(case[:2] for case in SPACING))
    for prompt, answer, (typed, _, text) in zip(batch.prompts, batch.answers, SPACING, strict=True):
        assert llama.words.decode(ids(prompt)[1:] + ids(answer)) == text
        assert llama.words.decode(ids(prompt)[1:]).rstrip(" ") == typed.rstrip(" ")
        assert ids(prompt) + ids(answer) == llama.words.encode(text) or typed == "It ended in 19"


@given(st.sampled_from(["bytes", "pieces"]), *[st.text("The Franceis1945.\n北京", min_size=1, max_size=12)] * 3)
def test_literal_ids_spell_exactly_what_was_typed(kind, prompt, answer, wrong):
    words, prompt = tokenizer(kind), f"A{prompt}"
    found = read_example(TokenizerCodec(words, literal=True), prompt, answer, wrong)
    assert words.decode(found.clean) == prompt
    assert [words.decode(found.clean + rest) for rest in (found.answer, found.wrong)] == [
        prompt + answer,
        prompt + wrong,
    ]
    assert found.inside_token or found.clean + found.answer == words.encode(prompt + answer)


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_a_trailing_space_is_the_answers_in_every_column(made, read, kind):
    llama = made("llama", kind, "<s> $A")
    batch = read(llama.model, ("The capital is ", "Paris", "France", "The France is "))
    found = [ids(rows[0]) for rows in (batch.prompts, batch.answers, batch.wrong, batch.corrupt)]
    assert found[0] == llama.words.encode("The capital is") and found[3] == llama.words.encode("The France is")
    assert found[0] + found[1] == llama.words.encode("The capital is Paris")
    assert found[0] + found[2] == llama.words.encode("The capital is France")


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_a_prompt_that_ends_inside_a_token_is_kept_with_a_warning(made, read, kind):
    llama = made("llama", kind, "<s> $A")
    batch = read(llama.model, ("of Fr", "ance"), ("of", " France"), literal=True)
    assert llama.words.decode(ids(batch.prompts[0])[1:] + ids(batch.answers[0])) == "of France"
    (warning,) = batch.warnings
    assert "1 of 2 rows the prompt ends inside a token" in warning and "row 1" in warning


@pytest.mark.parametrize(
    ("template", "names", "opening"),
    [("<s> $A", {}, [0]), ("<s> $A </s>", {}, [0]), (None, {}, []), (None, {"bos_token": "</s>"}, [1])],
)
def test_a_decoder_gets_the_tokenizers_own_bos_or_its_separator(template, names, opening):
    words = tokenizer("bytes", template, **names)
    plain = words.encode("The capital", add_special_tokens=False)
    assert TokenizerCodec(words).encode("The capital") == opening + plain
    assert TokenizerCodec(words).encode(words.decode(opening) + "The capital") == opening + plain
    assert TokenizerCodec(words, bos=False).encode("The capital") == plain


@pytest.mark.lens
def test_a_users_own_bridge_gets_the_ids_of_to_tokens(read, tmp_path):
    from transformer_lens.model_bridge import TransformerBridge

    words = tokenizer("bytes", bos_token=None)
    shape = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(vocab_size=len(words) + 1, num_hidden_layers=1, **shape)
    transformers.Qwen2ForCausalLM(config).save_pretrained(tmp_path)
    words.save_pretrained(tmp_path)
    model = TransformerBridge.boot_transformers(str(tmp_path), device="cpu")
    for prepend in (model.cfg.default_prepend_bos, not model.cfg.default_prepend_bos):
        model.cfg.default_prepend_bos = prepend
        assert read(model, ("The capital is", "Paris")).prompts.tolist() == model.to_tokens("The capital is").tolist()


@pytest.mark.lens
def test_bart_is_scored_after_its_target_prefix(read, tmp_path):
    words = tokenizer("bytes", "<s> $A </s>")
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    shape = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()}
    special = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.BartConfig(vocab_size=len(words), d_model=16, init_std=0.3, **shape, **special)
    bart = saved(tmp_path, transformers.BartForConditionalGeneration(config).eval(), words)
    given = words("The capital is", text_target="Paris", return_tensors="pt")
    logprobs = bart.original(given.input_ids, labels=given.labels).logits[0].log_softmax(1)
    expected = logprobs[range(len(logprobs)), given.labels[0]][1:-1].sum().item()
    batch = read(bart.model, ("The capital is", "Paris"), ("<s>The capital is</s>", "<s>Paris"))
    assert batch.source.tolist() == given.input_ids.tolist() * 2
    found = ablate_heads(bart.model, batch, heads="dec.L0H0", method="zero").baseline
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", ["bytes", "pieces", "words"])
@pytest.mark.parametrize(
    ("prompt", "answer"), [("The capital is [MASK]", "Paris"), ("The [MASK] of France", "capital")]
)
def test_a_masks_answer_is_the_token_that_would_stand_there(kind, prompt, answer):
    words = tokenizer(kind, "<s> $A </s>")
    found = read_example(TokenizerCodec(words, "masked"), prompt, answer)
    filled = [found.answer[0] if token == words.mask_token_id else token for token in found.clean]
    assert filled == words.encode(prompt.replace("[MASK]", answer))


def test_text_that_becomes_unk_gets_a_warning(made, read):
    t5 = made("t5", "pieces", "$A </s>")
    (warning,) = read(t5.model, ("The capital", "Paris"), ("The capital", "Ωμέγα")).warnings
    assert "1 of 2 rows, `answer`" in warning and "<unk>" in warning and "row 2" in warning
    assert not read(t5.model, ("The <unk>", "Paris")).warnings


def test_a_column_that_looks_meant_gets_a_warning(family, read):
    model, row = family("gpt2").model, ("Tom to", " Mary", " John", " Sam")
    (warning,) = read(model, row, columns=("clean", "answer", "Incorrect")).warnings
    assert "'Incorrect' is not read" in warning and "`wrong`" in warning
    assert not read(model, row, columns=("clean", "answer", "incorrect", "wrong")).warnings


@pytest.fixture(scope="module")
def opinionated(tmp_path_factory):
    """A model that has learnt three texts by heart."""
    words = tokenizer("bytes", "<s> $A")
    original = families.original("gpt2", len(words))
    texts = words(["1, 2, 3, 4", "np.array", "The capital is Paris"], padding=True, return_tensors="pt").input_ids
    optimiser = torch.optim.Adam(original.parameters(), 0.02)
    for _ in range(80):
        optimiser.zero_grad()
        original(texts, labels=texts.masked_fill(texts == 2, -100)).loss.backward()
        optimiser.step()
    return saved(tmp_path_factory.mktemp("opinionated"), original, words)


def test_a_spacing_that_the_model_much_prefers_reaches_the_result(opinionated, read):
    model, usual = opinionated.model, [("The capital is", "Paris")] * 200
    calls = []
    with model.original_model.register_forward_hook(lambda *_: calls.append(1)):
        batch = read(model, *usual, ("np.", "array"), *usual, ("1, 2,", "3"))
    assert 2 <= len(calls) <= 16
    spaced, tight = batch.warnings
    assert "row 201" in spaced and "'np. array'" in spaced and "literal=True" in spaced
    assert "row 402" in tight and "'1, 2, 3' far likelier" in tight and "literal=True" in tight
    assert spaced in ablate_heads(model, batch[:2], heads="L0H0", method="zero").warnings
    assert not read(model, usual[0], ("np.", " array"), ("1, 2,", " 3")).warnings
    assert not read(model, ("np.", "array"), literal=True).warnings


def test_answers_that_are_token_ids_get_a_warning_and_numbers_do_not(opinionated, read):
    (paris,) = opinionated.words.encode(" Paris", add_special_tokens=False)
    for typed in (str(paris), f"[{paris}]"):
        warnings = read(opinionated.model, ("The capital is", typed), literal=True).warnings
        assert len(warnings) == 1 and "token ids" in warnings[0] and "' Paris'" in warnings[0]
    assert not read(opinionated.model, ("1, 2, ", "3")).warnings


def test_every_unequal_pair_is_counted(family, read):
    rows = [("When Tom", "gave", "to", "When Tom and" if number % 2 else "When Sam") for number in range(40)]
    with pytest.raises(InputError, match=r"row 2 .*20 of 40 rows \(2, 4, 6, "):
        read(family("gpt2").model, *rows)
