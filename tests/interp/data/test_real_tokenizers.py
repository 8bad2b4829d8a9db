"""Real tokenizers and models, which are downloaded: the ids mean the text, alone and in any batch."""

import functools
import random

import families
import pytest
import torch
import transformers
from tiny_tokenizers import ids, saved

import interp
from analyses.ablate import ablate_heads
from interp import Batch
from interp.data.binding import for_model

pytestmark = pytest.mark.slow
DISTIL, PYTHIA, SMOL = "distilbert/distilgpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"
T5, BERT = "google-t5/t5-small", "google-bert/bert-base-uncased"
FAMILIES = {"gpt2": "gpt2", PYTHIA: "neox", SMOL: "llama", T5: "t5", BERT: "bert"}
SPACED = [
    "the capital of France is Paris war ended don't well-known",
    "été Straße niño größer café Łódź",
    "столица России Москва это город",
    "η πρωτεύουσα είναι Αθήνα",
    "عاصمة مصر هي القاهرة",
    "भारत की राजधानी दिल्ली है",
    "한국의 수도는 서울 이다",
]
UNSPACED = ["中国 的 首都 是 北京", "これ は 東京 です カメラ", "เมือง หลวง คือ กรุงเทพ"]


def example(rng):
    """A prompt, an answer, and the text that they are meant to make."""
    script = rng.choice(SPACED + UNSPACED)
    gap = " " if script in SPACED else ""
    prompt, answer = (gap.join(rng.choices(script.split(), k=rng.randint(1, most))) for most in (6, 2))
    number = str(rng.randrange(3000))
    ending, answer, gap = rng.choice(
        [
            *[("", answer, gap)] * 3,
            ("", number, gap),
            (f"{gap}{number}", answer, gap),
            (f"{gap}{number}", "45", ""),
            (" $", number, ""),
            (" \U0001f642", answer, ""),
            ("\n\n", answer, ""),
            (":\n    ", answer, ""),
            ("", ".", ""),
        ]
    )
    left, right = rng.choice([("", ""), (gap, ""), ("", gap), (gap, gap)])
    return prompt + ending + left, right + answer, prompt + ending + gap + answer


def baseline(model, batch):
    head = "L0H0" if batch.source is None else "dec.L0H0"
    return ablate_heads(model, for_model(batch, model), heads=head, method="zero", metric="logprob").baseline


@torch.no_grad()
def plain_logprob(made, prompt, answer):
    """One row, with no padding, in plain Hugging Face."""
    config = made.original.config
    if config.is_encoder_decoder:
        logits = made.original(torch.tensor([prompt]), labels=torch.tensor([answer])).logits[0]
    elif config.model_type == "bert":
        logits = made.original(torch.tensor([prompt])).logits[0, [prompt.index(made.words.mask_token_id)]]
    else:
        logits = made.original(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(1)[range(len(answer)), answer].sum().item()


@pytest.fixture(scope="module", params=FAMILIES)
def made(request, tmp_path_factory):
    """A real tokenizer, with a tiny random model of its family."""
    words = transformers.AutoTokenizer.from_pretrained(request.param)
    original = families.original(FAMILIES[request.param], len(words), 256)
    if request.param == T5:
        original.config.decoder_start_token_id = original.config.pad_token_id = words.pad_token_id
    made = saved(tmp_path_factory.mktemp("real"), original, words)
    made.name = request.param
    return made


def examples(made, count):
    rng = random.Random(0)
    if made.name != BERT:
        return [example(rng) for _ in range(count)]
    whole_words = [word for word in " ".join(SPACED + UNSPACED).split() if len(made.words.tokenize(word)) == 1]
    parts = [(example(rng)[2], rng.choice(whole_words), example(rng)[2]) for _ in range(count)]
    return [(f"{start} [MASK] {end}", word, f"{start} {word} {end}") for start, word, end in parts]


def test_the_ids_mean_the_text(made, read):
    cases, words = examples(made, 500), made.words
    batch = read(made.model, *(case[:2] for case in cases))
    opening, cut = [words.bos_token_id] * (made.name in ("gpt2", PYTHIA)), 0
    for prompt, answer, case in zip(map(ids, batch.inputs), map(ids, batch.answers), cases, strict=True):
        if made.name == T5:
            assert (prompt, [*answer, words.eos_token_id]) == (words.encode(case[0]), words.encode(case[1]))
        elif made.name == BERT:
            assert [answer[0] if token == words.mask_token_id else token for token in prompt] == words.encode(case[2])
        else:
            assert words.decode(prompt + answer, clean_up_tokenization_spaces=False) == words.decode(opening) + case[2]
            assert words.decode(prompt[len(opening) :]).rstrip(" ") == case[0].rstrip(" ")
            cut += prompt + answer != opening + words.encode(case[2])
    said = [warning.split()[1] for warning in batch.warnings if "inside a token" in warning]
    assert said == [str(cut)] * bool(cut) and cut < 50
    assert any("cannot write" in warning for warning in batch.warnings) == (made.name in (T5, BERT))


def test_a_row_scores_the_same_alone_and_in_any_batch(made, read):
    cases, rng, words = [case[:2] for case in examples(made, 8)], random.Random(1), made.words
    alone = [read(made.model, case) for case in cases]
    prompts, answers = ([ids(getattr(row, name)[0]) for row in alone] for name in ("inputs", "answers"))
    expected = [plain_logprob(made, *row) for row in zip(prompts, answers, strict=True)]
    assert [baseline(made.model, row) for row in alone] == pytest.approx(expected, abs=1e-4, rel=1e-5)
    words.pad_token = words.pad_token or words.eos_token
    for side in ("left", "right"):
        rows = rng.sample(range(len(cases)), rng.randint(4, len(cases)))
        asked, told = (words.pad({"input_ids": [x[n] for n in rows]}, padding_side=side) for x in (prompts, answers))
        batches = [read(made.model, *(cases[row] for row in rows))]
        for question, answer in ((asked, told), (asked.input_ids, told.input_ids)):
            given = {"prompts": words.pad_token_id, "source": question} if made.name == T5 else {"prompts": question}
            batches.append(Batch.from_tokens(answers=answer, **given))
        mean = sum(expected[row] for row in rows) / len(rows)
        assert [baseline(made.model, batch) for batch in batches] == pytest.approx([mean] * 3, abs=1e-4, rel=1e-5)


@pytest.fixture(scope="module")
def real():
    return functools.lru_cache(1)(interp.load_pretrained)


@pytest.mark.parametrize(
    ("name", "prompt", "answer", "logprob", "warning"),
    [
        (PYTHIA, "The Second World War ended in", "1945", -4.126, None),
        (DISTIL, "2 + 2 = ", "4", -3.419, None),
        (DISTIL, "中国的首都是", "北京", -15.147, None),
        (DISTIL, "1, 2, 3, 4,", "5", -5.135, "-0.09 against -5.1"),
        (DISTIL, "import numpy as np\nx = np.", "array", -12.156, "-3.00 against -12.16"),
        (DISTIL, "When Mary and John went to the park, John gave a book to", "5335", None, "token ids"),
        (DISTIL, "What is 123*45? ", "5535", None, None),
    ],
)
def test_ordinary_prompts(real, read, name, prompt, answer, logprob, warning):
    batch = read(real(name), (prompt, answer))
    assert [warning in found for found in batch.warnings] == [True] * bool(warning)
    if logprob:
        assert baseline(real(name), batch) == pytest.approx(logprob, abs=1e-2 if name == PYTHIA else 2e-3)


def test_the_padding_of_to_tokens_is_not_scored(real):
    model, texts = real(DISTIL), ["The capital of France is", "The largest and best known city of all France is"]
    paris = model.to_single_token(" Paris")
    with torch.no_grad():
        alone = [model(model.to_tokens(text))[0, -1].log_softmax(0)[paris].item() for text in texts]
    assert baseline(model, Batch.from_tokens(model.to_tokens(texts), paris)) == pytest.approx(sum(alone) / 2, abs=1e-4)
