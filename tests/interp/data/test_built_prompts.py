"""Prompts that a template makes from columns, and shots that are drawn from other rows."""

import pytest
import torch
from chats import TEMPLATES, chat_model

import headwise as hw
from headwise import InputError
from interp.data.splits import find_groups, split
from interp.models.tokens import unpadded

NAMES = ["Tom", "Sam", "Mary", "Kate", "John", "Paul", "Anna", "Mark"]
ROWS = [{"who": name, "answer": str(number)} for number, name in enumerate(NAMES)]


@pytest.fixture
def model(family):
    return family("gpt2").model


def text_at(batch, name):
    """For each row, the text of each place that the name has."""
    ranges = batch.described.own_ranges(name).tolist()
    decode = batch.codec.decode
    return [[decode(row[a:b]).strip() for a, b in own] for row, own in zip(batch.inputs.tolist(), ranges, strict=True)]


def prompts(batch):
    return [batch.codec.show(unpadded(row)) for row in batch.inputs]


def test_a_template_gives_the_prompts_that_one_would_type(model):
    rows = [{"a": "Tom", "b c": " Sam", "answer": "x"}, {"a": "{b c}", "b c": 7, "answer": "y"}]
    batch = hw.read_prompts(rows, model, template="{{{A}}} and {b c} to")
    assert prompts(batch) == ["{Tom} and Sam to", "{{b c}} and 7 to"]
    assert text_at(batch, "b c") == [["Sam"], ["7"]]


def test_a_value_is_found_where_the_template_put_it(model):
    """Though it occurs twice, or could be a token's index."""
    batch = hw.read_prompts([{"a": 2, "b": 2, "answer": 4}], model, template="{a} + {b} + {a} =")
    (first, third), (second,) = batch.described.own_ranges("a")[0].tolist(), batch.described.own_ranges("b")[0].tolist()
    assert first < second < third and text_at(batch, "a") == [["2", "2"]] and text_at(batch, "b") == [["2"]]
    assert batch.described.span("a:last").tolist() == [[third[1] - 1, third[1]]]
    assert batch.with_columns(b=[0]).described.span("b").tolist() == [[0, 1]]


def test_corrupt_prompts_from_a_template(model):
    rows = [{"who": "Tom", "corrupt_who": "Mary and Sam", "what": "pen", "answer": "x"}]
    batch = hw.read_prompts(rows, model, template="So {who} took a {what}", unequal="keep")
    assert prompts(batch.corrupted()) == ["So Mary and Sam took a pen"]
    assert text_at(batch.corrupted(), "who") == [["Mary and Sam"]] and text_at(batch.corrupted(), "what") == [["pen"]]
    rows = [{"clean": "Tom", "corrupt": "Mary and Sam", "answer": "x"}]
    batch = hw.read_prompts(rows, model, template="So {clean} took", unequal="keep")
    assert prompts(batch.corrupted()) == ["So Mary and Sam took"] and text_at(batch, "clean") == [["Tom"]]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"who": "a"}, {"template": "So {whom}"}, "{whom} in the template is no column.*which has 'who'"),
        ({"who": "a"}, {"template": "So who"}, "names no column"),
        ({"who": ""}, {"template": "So {who}"}, "`who`, which the template needs, is empty"),
        ({"a": {"x": "1"}, "b": {"x": "2"}}, {"template": "So {x}"}, "could mean 'a.x', 'b.x'"),
        ({"who": "a", "p": "b"}, {"template": "So {who}", "columns": "clean=p"}, "leave one out"),
        ({"who": "a", "corrupt": "b"}, {"template": "So {who}"}, "If it holds another who"),
        ({"p": "So {} went"}, {"template": "Q: {p}"}, "no column fills it"),
        ({"clean": "a", "answer": "b"}, {"shots": 1}, "there are 0; ask for fewer"),
        ({"clean": "a"}, {"shots": 1}, "these have none"),
    ],
)
def test_a_mistake_is_refused(row, options, message, model):
    with pytest.raises(InputError, match=message):
        hw.read_prompts([row], model, **options)


@pytest.mark.parametrize(
    ("value", "warning"), [("1945.0", "decimal point"), ("Zoe\u0308", "NFC"), (r"Bras\u00edlia", r"such as \u00ed,")]
)
def test_a_value_that_a_program_may_have_respelt_is_kept_with_a_warning(value, warning, model):
    batch = hw.read_prompts([{"x": value}], model, template="So {x} gave")
    assert batch.columns.clean[0] == f"So {value} gave" and warning in batch.warnings[0]


def test_a_lettered_choice_gets_its_space(model):
    rows = [{"q": "Tom", "answer": "(B)"}]
    answers = [hw.read_prompts(rows, model, template=text).answers[0].tolist() for text in ("{q}:", "{q}")]
    assert [model.tokenizer.decode(answer) for answer in answers] == [" (B)", "(B)"]


def test_shots_are_other_rows_with_their_answers(model):
    batch = hw.read_prompts(ROWS, model, template="{who}:", shots=3)
    worked = {f"{row['who']}: {row['answer']}" for row in ROWS}
    for row, prompt in zip(ROWS, prompts(batch), strict=True):
        *shots, own = prompt.split("\n")
        assert own == f"{row['who']}:" and len({*shots}) == 3 and {*shots} <= worked - {f"{own} {row['answer']}"}
    assert prompts(batch) == batch.to_frame().clean.tolist() and text_at(batch, "who") == [[name] for name in NAMES]
    assert prompts(hw.read_prompts(ROWS, model, template="{who}:", shots=3)) == prompts(batch)
    assert prompts(hw.read_prompts(ROWS, model, template="{who}:", shots=3, seed=1)) != prompts(batch)


def test_no_shot_gives_the_answer_away(model):
    pairs = [("Tom", "Sam"), ("Sam", "Tom"), ("Tom", "Sam"), ("Mary", "Kate"), ("John", "Paul")]
    batch = hw.read_prompts([{"a": a, "answer": b} for a, b in pairs], model, template="{a}:", shots=2)
    assert {*prompts(batch)[0].split("\n")} == {"Mary: Kate", "John: Paul", "Tom:"}
    assert prompts(batch)[0] == prompts(batch)[2]


def test_a_pair_shares_its_shots_and_a_position_is_never_in_them(model):
    partners = [NAMES[number ^ 1] for number in range(len(NAMES))]
    rows = [
        {"clean": f"{name} gave", "corrupt": f"{other} gave", "answer": "a", "verb": "gave"}
        for name, other in zip(NAMES, partners, strict=True)
    ]
    batch = hw.read_prompts(rows, model, shots=2, unequal="keep")
    for clean, corrupt, other in zip(prompts(batch), prompts(batch.corrupted()), partners, strict=True):
        assert corrupt == f"{clean.rpartition(chr(10))[0]}\n{other} gave" and other not in clean
    assert torch.equal(batch.described.span("verb")[:, 1], (batch.prompts >= 0).sum(1))
    assert find_groups([batch]).numbers.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


def test_rows_that_choose_are_never_shown_a_row_that_reports(model):
    batch = hw.read_prompts(ROWS, model, template="{who}:", shots=2)
    halves = split(batch, 0)
    held_out = halves.reporting.columns.who.tolist()
    assert any(name in prompt for prompt in prompts(batch) for name in held_out if not prompt.endswith(f"{name}:"))
    assert not any(name in prompt for prompt in prompts(halves.choosing) for name in held_out)
    assert all(prompt.count("\n") == 2 for prompt in prompts(halves.choosing))
    assert text_at(halves.choosing, "who") == [[name] for name in halves.choosing.columns.who]
    assert {*prompts(halves.reporting)} <= {*prompts(batch)}


def test_in_a_chat_template_each_shot_is_two_turns(family, tmp_path):
    model = hw.load_pretrained(chat_model(family, tmp_path, TEMPLATES["turns"]))
    batch = hw.read_prompts(ROWS, model, template=" {who} gave ", shots=2, system="Be brief.")
    halves = split(batch, 0)
    for some in (batch, halves.choosing):
        turns = some.layout(0).turns
        assert [turn.role for turn in turns] == ["system", "user", "assistant", "user", "assistant", "user"]
        assert NAMES[int(turns[2].text)] in turns[1].text
        assert text_at(some, "who") == [[name] for name in some.columns.who]
    assert not any(name in prompt for prompt in prompts(halves.choosing) for name in halves.reporting.columns.who)
