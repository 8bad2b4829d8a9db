"""`generate`, `to_tokens` and the tokenizer of a pretrained model give the ids that an analysis reads."""

import copy
import functools

import families
import pytest
import torch
import transformers
import zoo
from chats import TEMPLATES, TURNS, chat_model
from tiny_tokenizers import saved, tokenizer

import headwise as hw
from interp.models.codec import pretrained_codec
from interp.models.text import chat_settings
from interp.models.tokens import unpadded

pytestmark = pytest.mark.lens

TEXTS = ["The capital of France is", "playing"]
GREEDY = {"max_new_tokens": 4, "do_sample": False}
# A model type, what its tokenizer adds, and what a prompt must begin with.
CASES = {
    "no BOS": ("llama", None, []),
    "its own BOS": ("llama", "<s> $A", [0]),
    "an end token too": ("llama", "<s> $A </s>", [0]),
    "GPT-2": ("gpt2", None, [0]),
    "a Gemma whose tokenizer adds none": ("gemma2", None, [0]),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @functools.cache
    def make(family, template):
        words = tokenizer("bytes", template)
        return saved(tmp_path_factory.mktemp(family), families.original(family, len(words)), words)

    return make


def analysed(model, text, **options):
    batch = hw.read_prompts([{"clean": text, "answer": " Paris"}], model, **options)
    return unpadded(batch.inputs[0])


def continued(original, ids):
    tokens = torch.tensor([ids])
    return original.generate(tokens, attention_mask=torch.ones_like(tokens), **GREEDY)[0].tolist()


@pytest.mark.parametrize("case", CASES)
def test_every_way_in_gives_the_same_ids(made, case):
    family, template, opening = CASES[case]
    loaded = made(family, template)
    model = loaded.model
    expected = [opening + loaded.words.encode(text, add_special_tokens=False) for text in TEXTS]
    outputs = [continued(loaded.original, ids) for ids in expected]
    for text, ids, output in zip(TEXTS, expected, outputs, strict=True):
        assert analysed(model, text) == model.to_tokens(text)[0].tolist() == model.tokenizer(text).input_ids == ids
        assert len(model.to_str_tokens(text)) == model(text).shape[1] == len(ids)
        assert model.generate(text, return_type="tokens", verbose=False, **GREEDY)[0].tolist() == output
        assert model.hf_generate(text, return_type="tokens", **GREEDY)[0].tolist() == output
    together = model.generate(TEXTS, return_type="tokens", verbose=False, **GREEDY)
    assert together[:, -4:].tolist() == [output[-4:] for output in outputs]
    assert model.hf_generate(TEXTS, **GREEDY) == loaded.words.batch_decode(outputs, skip_special_tokens=True)


@pytest.mark.parametrize("case", CASES)
def test_a_bos_is_never_doubled_and_can_be_asked_for_or_left_out(made, case):
    loaded = made(*CASES[case][:2])
    model, plain = loaded.model, loaded.words.encode(TEXTS[0], add_special_tokens=False)
    typed = "<s>" + TEXTS[0]
    assert model.to_tokens(typed)[0].tolist() == analysed(model, typed) == [0, *plain]
    assert model.hf_generate(typed, return_type="tokens", **GREEDY)[0, : len(plain) + 1].tolist() == [0, *plain]
    assert model.to_tokens(TEXTS[0], prepend_bos=True)[0].tolist() == [0, *plain]
    assert model.to_tokens(TEXTS[0], prepend_bos=False)[0].tolist() == analysed(model, TEXTS[0], bos=False) == plain
    assert model.to_single_token(" capital") == plain[1]
    assert model.to_tokens("").tolist() == [[0]]
    assert model.to_tokens("playing " * 99).shape == (1, model.cfg.n_ctx)


def test_analyses_follow_a_change_of_the_models_default_or_its_tokenizer(made):
    model = hw.load_pretrained(made("llama", None).model.cfg.model_name)
    plain = analysed(model, TEXTS[0])
    model.cfg.default_prepend_bos = True
    assert analysed(model, TEXTS[0]) == model.to_tokens(TEXTS[0])[0].tolist() == [0, *plain]
    other = transformers.AutoTokenizer.from_pretrained(model.cfg.model_name, add_bos_token=True, add_prefix_space=True)
    other.add_tokens(["capital of"])
    model.tokenizer = other
    assert analysed(model, TEXTS[0]) == model.to_tokens(TEXTS[0])[0].tolist() != [0, *plain]


def test_a_copy_of_a_model_reads_text_by_its_own_settings(made):
    model = made("gpt2", None).model
    copied = copy.deepcopy(model)
    copied.cfg.default_prepend_bos = False
    assert copied.to_tokens(TEXTS[0]).tolist() == model.to_tokens(TEXTS[0])[:, 1:].tolist()


def test_a_masked_model_keeps_the_tokens_on_both_sides(tmp_path):
    words = tokenizer("words", "<s> $A </s>")
    model = saved(tmp_path, families.original("bert", len(words)), words).model
    text = "The capital is [MASK]"
    assert model.to_tokens(text)[0].tolist() == analysed(model, text) == words.encode(text)


@pytest.mark.parametrize("model_type", ["gemma", "gemma3_text", "gemma3n", "gemma4", "gemma4_text", "recurrent_gemma"])
def test_every_gemma_gets_its_bos(model_type):
    words = tokenizer("bytes")
    codec = pretrained_codec(words, transformers.CONFIG_MAPPING[model_type](), "decoder")
    assert codec.encode("playing") == [words.bos_token_id, *words.encode("playing")]


def test_generation_under_ablation_is_hugging_faces_under_a_hook(made):
    loaded = made("llama", None)
    kept = torch.arange(16) // 4 != 1
    with zoo.Reference(loaded.original).heads(0).register_forward_pre_hook(lambda _, x: x[0] * kept):
        expected = [continued(loaded.original, loaded.words.encode(text)) for text in TEXTS]
    with hw.ablated(loaded.model, "L0H1", method="zero"):
        found = [loaded.model.generate(text, return_type="tokens", verbose=False, **GREEDY) for text in TEXTS]
    assert [tokens[0].tolist() for tokens in found] == expected


@pytest.mark.parametrize("template", TEMPLATES)
def test_text_that_is_templated_already_is_not_templated_again(template, family, tmp_path):
    model = hw.load_pretrained(chat_model(family, tmp_path, TEMPLATES[template]))
    question = [{"role": "user", "content": "Where is Mary?"}]
    render = functools.partial(model.tokenizer.apply_chat_template, tokenize=False)
    whole = render(question, add_generation_prompt=True)
    for text in (whole, whole.removeprefix("<s>"), render([{"role": "system", "content": "Be brief."}, *question])):
        with pytest.raises(hw.InputError, match=r"row 1.*in the chat template already.*leave out chat=True"):
            analysed(model, text, chat=True)
    assert analysed(model, "Where is Mary?", chat=True) == model.to_tokens(whole)[0].tolist()
    assert "What does <s> mean?" in model.tokenizer.decode(analysed(model, "What does <s> mean?", chat=True))


def test_a_template_writes_the_same_date_on_every_day(family, tmp_path):
    template = "{{ strftime_now('%d %b %Y') }}" + TEMPLATES["turns"]
    model = hw.load_pretrained(chat_model(family, tmp_path / "dated", template))
    rows, question = [{"clean": "Who?", "answer": "Mary"}], [{"role": "user", "content": "Who?"}]
    data = hw.read_prompts(rows, model, chat=True)
    words = transformers.AutoTokenizer.from_pretrained(tmp_path / "dated")
    assert not words.apply_chat_template(question, tokenize=False).startswith("26 Jul 2024")
    assert words.decode(data.prompts[0]).startswith("26 Jul 2024")
    for each in (model.tokenizer, copy.deepcopy(model.tokenizer)):
        assert each.apply_chat_template(question, add_generation_prompt=True).input_ids == data.prompts[0].tolist()
    assert hw.ablate(model, data, components="L0H0", method="zero").summary["chat_date"] == "2024-07-26"
    model.tokenizer.save_pretrained(tmp_path / "saved")
    assert (tmp_path / "saved" / "chat_template.jinja").read_text() == template
    undated = hw.load_pretrained(chat_model(family, tmp_path / "undated", TURNS))
    assert chat_settings(hw.read_prompts(rows, undated, chat=True).codec) == {}


@pytest.mark.slow
def test_smollm2_generates_what_hugging_face_does():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, words = hw.load_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    question = [{"role": "user", "content": "What colour is the sky?"}]
    templated = words.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
    kept = torch.arange(576) // 64 != 1
    for text in ("The sky is", templated):
        ids = words.encode(text)
        assert model.to_tokens(text)[0].tolist() == model.tokenizer.encode(text) == analysed(model, text) == ids
        with original.model.layers[0].self_attn.o_proj.register_forward_pre_hook(lambda _, x: x[0] * kept):
            expected = continued(original, ids)
        with hw.ablated(model, "L0H1", method="zero"):
            assert model.generate(text, return_type="tokens", verbose=False, **GREEDY)[0].tolist() == expected
    with pytest.raises(hw.InputError, match="in the chat template already"):
        analysed(model, templated, chat=True)
