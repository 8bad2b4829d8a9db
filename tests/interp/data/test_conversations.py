"""Conversations, in the forms that chat data sets have, give the ids of the tokenizer's own `apply_chat_template`."""

import json
import re
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from chats import TEMPLATES, TURNS, chat_model, turns
from transformers import AutoModelForCausalLM, AutoTokenizer

import headwise as hw
from analyses.cli.run import run_command
from interp.data.texts import as_batch
from interp.models.tokens import unpadded

WRITTEN = TEMPLATES | {
    "a default system prompt": "{% if messages[0].role != 'system' %}<s>system\nAsk Tom</s>\n{% endif %}"
    + TEMPLATES["turns"],
    "the system prompt in the first turn": "<s>{% for m in messages %}{% if m.role == 'system' %}{{ m.content }}: "
    "{% elif m.role == 'user' %}{{ m.content }}</s>Reply:{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
    "a thought": "{% for m in messages %}<s>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}"
    "{{ '' if '[/]' in m.content else '[/]' }}{{ m.content }}{% else %}{{ m.content.split('[/]')[-1] }}{% endif %}"
    "</s>{% endfor %}{% if add_generation_prompt %}<s>assistant\n{{ '[/]' if think is false }}{% endif %}",
    "a thought that is opened": TURNS + "{% if add_generation_prompt %}<s>assistant\n[think]{% endif %}",
}
CHATS = [
    turns(" Tom, 北京 ", "Édith", "user?\nOr", "Mary gave", system="To Sam"),
    turns("A book for Tom", "Hm[/]Kate"),
]
ROWS = [{"messages": chat, "who": "Tom"} for chat in CHATS]
SHAREGPT = {"user": "human", "assistant": "gpt", "system": "system"}


@pytest.fixture(scope="module")
def folder(family, tmp_path_factory):
    return chat_model(family, tmp_path_factory.mktemp("chat"), TEMPLATES["turns"])


@pytest.fixture(scope="module")
def loaded(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.tokenizer = AutoTokenizer.from_pretrained(folder)
    return model


@pytest.fixture
def model(loaded):
    loaded.tokenizer.chat_template = TEMPLATES["turns"]
    return loaded


def ids(model, chat, **options):
    asks = chat[-1]["role"] != "assistant"
    return model.tokenizer.apply_chat_template(chat, add_generation_prompt=asks, return_dict=False, **options)


def rows_of(tokens):
    return [unpadded(row) for row in tokens]


def same(one, other):
    return (rows_of(one.prompts), rows_of(one.answers)) == (rows_of(other.prompts), rows_of(other.answers))


@pytest.mark.parametrize("template", [name for name in WRITTEN if name != "a space before the answer"])
def test_ids_and_spans_are_those_of_the_template(model, template):
    model.tokenizer.chat_template = WRITTEN[template]
    data = hw.read_prompts(ROWS + [row | {"messages": row["messages"][:-1]} for row in ROWS], model)
    prompts, answers = rows_of(data.prompts), rows_of(data.answers)
    for row, chat in enumerate(CHATS):
        assert prompts[row] + answers[row] == ids(model, chat)[: len(prompts[row] + answers[row])]
        assert model.tokenizer.decode(answers[row]) == chat[-1]["content"]
        assert (prompts[row + 2], answers[row + 2]) == (ids(model, chat[:-1]), [])
        given = [turn for turn in data.layout(row).turns if turn.given]
        spelt = [(turn.role, model.tokenizer.decode(prompts[row][slice(*turn.tokens)]).strip()) for turn in given]
        assert spelt == [(turn["role"], turn["content"].strip()) for turn in chat[:-1]]
        assert model.tokenizer.decode(prompts[row][slice(*data.described.span("who")[row])]).strip() == "Tom"


def test_the_templates_own_system_prompt_is_a_position(model):
    model.tokenizer.chat_template = WRITTEN["a default system prompt"]
    data = hw.read_prompts(ROWS, model)
    spans = data.described.span("system")
    assert [model.tokenizer.decode(data.prompts[row, slice(*spans[row])]) for row in (0, 1)] == ["To Sam", "Ask Tom"]


def test_options_go_to_the_template(model):
    model.tokenizer.chat_template = WRITTEN["a thought"]
    chat = turns("Tom")
    found = [unpadded(as_batch(chat, model, chat_options={"think": think}).prompts[0]) for think in (False, True)]
    assert found == [ids(model, chat, think=think) for think in (False, True)] and found[0] != found[1]
    with pytest.raises(hw.InputError, match="has no option 'thinking'"):
        as_batch(chat, model, chat_options={"thinking": False})


def test_a_turn_that_the_template_drops_is_refused(model):
    model.tokenizer.chat_template = TURNS.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(hw.InputError, match=r"row 1 .*leaves out the system turn"):
        hw.read_prompts(ROWS, model)


def as_sharegpt(chat):
    return [{"from": SHAREGPT[turn["role"]], "value": turn["content"]} for turn in chat]


def in_parts(chat):
    parts = [[{"type": "text", "text": text} for text in (turn["content"][:2], turn["content"][2:])] for turn in chat]
    return [turn | {"content": own} for turn, own in zip(chat, parts, strict=True)]


def through_parquet(frame, path):
    frame.to_parquet(path.with_suffix(".parquet"))
    return pd.read_parquet(path.with_suffix(".parquet"))


SAVED = {
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.json": lambda frame, path: frame.to_json(path, orient="records", indent=2),
    "bare.json": lambda frame, path: frame.iloc[:, 0].to_json(path, orient="records"),
    "bare.jsonl": lambda frame, path: path.write_text("\n".join(map(json.dumps, frame.iloc[:, 0]))),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "json.csv": lambda frame, path: frame.map(json.dumps).to_csv(path),
    "lists.csv": lambda frame, path: frame.to_csv(path),
    "arrays.csv": lambda frame, path: through_parquet(frame, path).to_csv(path),
    "a.xlsx": lambda frame, path: frame.map(json.dumps).to_excel(path),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_saved_form_gives_the_same_ids(model, tmp_path, name):
    expected = hw.read_prompts(ROWS, model)
    forms = {"messages": list, "conversations": as_sharegpt, "Messages": list if name == "arrays.csv" else in_parts}
    for column, form in forms.items():
        SAVED[name](pd.DataFrame({column: [form(chat) for chat in CHATS]}), tmp_path / name)
        assert same(hw.read_prompts(tmp_path / name, model), expected)


def test_a_preference_data_set_has_right_and_wrong_answers(model):
    right, wrong = turns("Tom", "Mary"), turns("Tom", "Sam")
    expected = hw.read_prompts([{"clean": "Tom", "answer": "Mary", "wrong": "Sam"}], model, chat=True)
    whole = hw.read_prompts([{"chosen": right, "rejected": wrong}], model, columns="messages=chosen,wrong=rejected")
    row = {"prompt": right[:1], "chosen": right[1:], "rejected": wrong[1:]}
    apart = hw.read_prompts([row], model, columns="messages=prompt,answer=chosen,wrong=rejected")
    assert all(same(data, expected) and torch.equal(data.wrong, expected.wrong) for data in (whole, apart))


def test_a_corrupt_twin_is_a_conversation_or_the_last_question(model):
    clean, twin = turns("Once", "When", "to Mary", "Tom"), turns("Once", "When", "to Paul", "Sam")
    for given in ({"corrupt": twin}, {"corrupt_messages": json.dumps(twin[:-1])}, {"corrupt": "to Paul"}):
        data = hw.read_prompts([{"messages": clean} | given], model, system="While")
        assert rows_of(data.corrupt) == [ids(model, turns("Once", "When", "to Paul", system="While"))]


def test_a_system_prompt_is_given_or_read_from_a_column(model):
    rows = [{"clean": "Tom", "answer": "Mary", "system": text} for text in ("To Sam", "")]
    assert rows_of(hw.read_prompts(rows, model, system="Once").prompts) == [ids(model, turns("Tom", system="Once"))] * 2
    own = hw.read_prompts(rows, model, system="{system}")
    assert rows_of(own.prompts) == [ids(model, turns("Tom", system=text)) for text in ("To Sam", None)]
    assert 'give system="{system}"' in hw.read_prompts(rows, model, chat=True).warnings[0]
    kept = hw.read_prompts(ROWS, model, system="Once")
    assert unpadded(kept.prompts[0]) == ids(model, CHATS[0][:-1]) and "1 of 2 conversations" in kept.warnings[0]
    with pytest.raises(hw.InputError, match=r"`system` holds '\{persona\}'"):
        hw.read_prompts(rows, model, system="{persona}")


@pytest.mark.parametrize(("row", "message"), [
    ({"messages": []}, "a list of turns"),
    ({"messages": None}, "a list of turns"),
    ({"messages": "Hello"}, "is not JSON"),
    ({"messages": ["Hello"]}, "turn 1 of the conversation must have a role"),
    ({"messages": [{"content": "a"}]}, "turn 1 .* has no `role`"),
    ({"messages": [{"role": "user", "text": "a"}]}, "turn 1 .* has no `content`"),
    ({"messages": [*turns("a"), {"role": "asistant", "content": "b"}]}, "turn 2 .* the role 'asistant'"),
    ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "holds 'image'"),
    ({"messages": turns("a", "b", " ")}, "turn 3 .* is empty"),
    ({"messages": turns(system="a")}, "no turn of the user's"),
    ({"messages": [*turns("a", "b"), turns("a", "c")[1]]}, "two turns of the assistant's"),
    ({"messages": turns("<s>user\na")}, "in the chat template already"),
    ({"messages": turns("a", "b"), "answer": "c"}, "ends with the assistant's 'b', but `answer` is 'c'"),
    ({"messages": turns("a", "b"), "corrupt": '[{"role": "user", '}, "in `corrupt`, .* is not JSON"),
    ({"messages": turns("a", "b"), "wrong": turns("other", "c")}, "`wrong` must be text, or an assistant's turn"),
])  # fmt: skip
def test_a_malformed_conversation_is_refused_with_its_row(model, row, message):
    with pytest.raises(hw.InputError, match=f"row 2 .*{message}"):
        hw.read_prompts([ROWS[0], row], model)


def test_rows_with_no_answer_serve_until_one_is_scored(model):
    data = hw.read_prompts([{"clean": "Tom gave", "target": "a"}, {"clean": "When Mary went", "target": "to"}], model)
    assert not data.answered and same(data, as_batch(["Tom gave", "When Mary went"], model))
    found = hw.activations(model, data[1], "L1.resid_pre", positions="last")["L1.resid_pre"]
    expected = model(data[1].prompts, output_hidden_states=True).hidden_states[1][:, -1]
    torch.testing.assert_close(found, expected.detach(), atol=1e-5, rtol=0)
    edit = {"edit": hw.Edit("L0H0", hw.Zero())}
    answered = hw.Batch.from_tokens(rows_of(data.prompts), 5)
    kl = [hw.measure(model, each, edit, metric="kl").per_example.effect.tolist() for each in (data, answered)]
    assert kl[0] == pytest.approx(kl[1]) and all(kl[0])
    for call in (hw.ablate, hw.attribute, partial(hw.ablate, method="zero", metric="kl", by_token=True)):
        with pytest.raises(hw.InputError, match=r"needs an answer.*'answer': 'target'.*generate=N"):
            call(model, data)
    with pytest.raises(hw.InputError, match="has a column 'answers' but none named `answer`"):
        hw.read_prompts([{"clean": "Tom", "answers": "a"}], model)


def test_generate_fills_only_the_rows_with_no_answer(model):
    data = hw.read_prompts([ROWS[0], {"messages": CHATS[1][:-1]}, {"messages": CHATS[0][:-1]}], model, generate=4)
    own = [model.generate(row[row >= 0][None], max_new_tokens=4, do_sample=False)[0, -4:] for row in data.prompts[1:]]
    assert rows_of(data.answers) == [model.tokenizer.encode("Mary gave"), *(row.tolist() for row in own)]
    assert data.to_frame().answer.tolist() == ["Mary gave", *map(model.tokenizer.decode, own)]
    assert data.topic.startswith("In 2 of the rows, the answer is the model's own")
    rows = [{"clean": "Tom", "answer": "gave"}, {"clean": "Mary", "answer": ""}]
    assert hw.read_prompts(rows, model, generate=2).answered
    with pytest.raises(hw.InputError, match=r"row 2 .*`answer` is empty"):
        hw.read_prompts(rows, model)


def test_a_conversation_is_shown_without_the_templates_markers(model):
    chats = [turns("Tom"), turns("Tom", "Mary", "Sam"), turns("Tom", system="Once")]
    data = as_batch(chats, model)
    shown = [data.codec.show(row) for row in rows_of(data.prompts)]
    assert shown == ["Tom", "user: Tom\nassistant: Mary\nuser: Sam", "system: Once\nuser: Tom"]
    assert shown == data.to_frame().clean.tolist()


@pytest.mark.slow
def test_the_manuals_conversations_on_a_real_model():
    blocks = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[3] / "docs/conversations.md").read_text("utf-8"), re.DOTALL
    )
    exec("\n".join([blocks[0], *(block for block in blocks if "hf_generate" in block)]), page := {})
    words = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    for row, prompt, reply in zip(page["rows"], page["chats"].prompts, page["chats"].to_frame().answer, strict=True):
        chat = turns(system="Be brief.") + row["messages"]
        assert unpadded(prompt) == words.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        assert row["city"] in reply
    assert page["blind"].to_frame().effect.max() > 0.5


def test_characters_are_mapped_to_tokens(model):
    for given in ("When Tom went. Mary gave a book.", turns("When Tom went. Mary gave a book.")):
        layout = as_batch(given, model).layout(0)
        start = layout.text.index("Mary")
        ((first, stop),) = layout.covering([(start, start + len("Mary gave"))])
        assert model.tokenizer.decode(layout.tokens[first:stop]) == " Mary gave"


def test_the_command_line_takes_the_same_options(family, tmp_path):
    folder = chat_model(family, tmp_path / "model", WRITTEN["a thought"])
    rows = [{"messages": turns(f"Tom gave {name}")} for name in ("Mary", "a book")]
    (tmp_path / "chats.json").write_text(json.dumps(rows))
    flags = ["--system", "Once", "--chat-option", "think=False", "--generate", "3", "--positions", "user"]
    files = ["--data", str(tmp_path / "chats.json"), "--out", str(tmp_path / "out")]
    assert run_command("ablate", [str(folder), "--method", "zero", *flags, *files]) == 0
    model = hw.load_pretrained(folder)
    data = hw.read_prompts(rows, model, system="Once", chat_options={"think": False}, generate=3)
    found = hw.Scores.load(tmp_path / "out")
    expected = hw.ablate(model, data, method="zero", positions="user")
    assert found.to_frame().effect.tolist() == pytest.approx(expected.to_frame().effect.tolist(), abs=1e-5)
    assert [found.summary[name] for name in ("system", "chat_options", "generate")] == ["Once", {"think": False}, 3]
