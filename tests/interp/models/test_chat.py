"""Under a chat template, the ids are those of the tokenizer's own conversation."""

import pytest
import torch
from chats import TEMPLATES, TURNS, chat_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import headwise as hw
from interp.models.tokens import unpadded

ROWS = [
    {"clean": "Where was Édith Piaf born?", "subject": "Édith Piaf", "answer": "Paris", "wrong": "In Rome"},
    {"clean": "请问北京在哪里", "subject": "北京", "answer": "中国", "wrong": "日本"},
    {"clean": "user is a word of", "subject": "user", "answer": "English", "wrong": "French"},
]


@torch.no_grad()
def check(name):
    model, words = hw.load_pretrained(name), AutoTokenizer.from_pretrained(name)
    plain, data = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        hw.read_prompts(ROWS, model, chat=True),
    )
    edit = hw.Edit("L1.resid_pre", hw.Scale(0.5), "subject")
    found = hw.measure(model, data, {"edit": edit}, metric="logprob").per_example
    for number, row in enumerate(ROWS):
        turns = [{"role": "user", "content": row["clean"]}, {"role": "assistant", "content": row["answer"]}]
        whole = words.apply_chat_template(turns, return_dict=False)
        prompt, answer = unpadded(data.prompts[number]), unpadded(data.answers[number])
        assert prompt + answer == whole[: len(prompt + answer)] and words.decode(answer).strip() == row["answer"]
        start, stop = data.described.span("subject")[number].tolist()
        assert words.decode(prompt[start:stop]).strip() == row["subject"]
        assert words.decode(prompt[stop:]).startswith(row["clean"].partition(row["subject"])[2])

        def logprob(scale, prompt=prompt, answer=answer, span=slice(start, stop)):
            def hook(_, args):
                args[0][:, span] *= scale

            with plain.model.layers[1].register_forward_pre_hook(hook):
                logits = plain(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
            return float(logits.log_softmax(1)[range(len(answer)), answer].sum())

        assert [found.baseline[number], found.effect[number]] == pytest.approx(
            [logprob(1), logprob(1) - logprob(0.5)], abs=1e-4
        )


@pytest.mark.parametrize("template", TEMPLATES)
def test_answers_and_spans_are_those_of_the_conversation(template, family, tmp_path):
    check(chat_model(family, tmp_path, TEMPLATES[template]))


@pytest.mark.slow
def test_a_real_chat_model():
    check("HuggingFaceTB/SmolLM2-135M-Instruct")


def test_a_template_that_opens_a_thought_is_warned_of(family, tmp_path):
    template = TURNS + "{% if add_generation_prompt %}<s>assistant\n<think>{% endif %}"
    data = hw.read_prompts(ROWS, hw.load_pretrained(chat_model(family, tmp_path, template)), chat=True)
    assert any("may expect to reason first" in text for text in data.warnings)


def test_a_model_with_no_template_is_refused(family):
    with pytest.raises(hw.InputError, match="needs a decoder whose tokenizer has a chat template"):
        hw.read_prompts(ROWS, family("gpt2").model, chat=True)
