"""Named positions mean the tokens that cover their text, in each example."""

import json

import command_lines
import pandas as pd
import plain_hooks
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import random_model

import headwise as hw
from interp.models.tokens import unpadded
from tasks.registry import TASKS

pytestmark = pytest.mark.lens

ROWS = [[1, 2, 3, 4, 5], [1, 2, 3, 4, 6, 7], [1, 2, 3, 8], [1, 2, 3, 4, 5]]
SPANS = [(1, 3), (2, 5), (3, 4), (2, 3)]
DATA = hw.Batch.from_tokens(ROWS, [9] * 4, wrong=[0] * 4, corrupt=[[*row[:2], 10, *row[3:]] for row in ROWS])
DATA = DATA.with_columns(subject=["2 3", "3 4 6", "8", "3"], place=[0, 2, -2, 1])


@pytest.fixture(scope="module")
def model():
    return random_model()


def places(name, row):
    start, stop = SPANS[row]
    named = {"subject": range(start, stop), "subject:first": [start], "SUBJECT:last": [stop - 1]}
    return list((named | {"subject-1": [start - 1], "place": [[0, 2, 2, 1][row]]})[name])


def effects(model, edit, executor="auto"):
    return hw.measure(model, DATA, {"edit": edit}, metric="logprob", executor=executor).per_example.effect.tolist()


def plain_effect(model, row, name, change):
    example = plain_hooks.Example(model, DATA, row)
    with plain_hooks.hooked(model, name, change):
        edited = example.logprob()
    return example.logprob() - edited


@settings(max_examples=30)
@given(
    st.sampled_from(["subject", "subject:first", "SUBJECT:last", "subject-1", "place"]),
    st.sampled_from(["L0.resid_pre", "L0H1.k", "L0.mlp", "L1H0.v"]),
    st.sampled_from(["scale", "mean", "donor", "corrupt"]),
    st.sampled_from(["engine", "hooks"]),
)
def test_an_edit_at_a_name_equals_a_plain_hook_on_prompts_that_begin_alike(model, name, component, kind, executor):
    donors = [1, 2, 3, 0]
    own = [plain_hooks.Example(model, DATA, row).activation(component) for row in range(4)]
    mean = torch.cat([own[row][places(name, row)] for row in range(4)]).mean(0)

    def change(row):
        at, theirs = places(name, row), places(name, donors[row])
        new = {
            "scale": -2 * own[row][at],
            "mean": mean,
            "donor": own[donors[row]][([theirs[0]] * len(at) + theirs)[-len(at) :]],
            "corrupt": plain_hooks.Example(model, DATA.corrupted(), row).activation(component)[at],
        }[kind]
        return lambda x: x.index_put((torch.tensor(at),), new)

    operation = {"scale": hw.Scale(-2), "mean": hw.Mean(), "donor": hw.Resample(DATA[donors])}
    edit = hw.Edit(component, operation.get(kind, hw.Resample(DATA.corrupted())), name)
    expected = [plain_effect(model, row, component, change(row)) for row in range(4)]
    assert effects(model, edit, executor) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("executor", ["engine", "hooks"])
def test_knockout_of_named_keys(model, executor):
    def cut(row):
        def change(pattern):
            pattern[:, places("subject", row)] = 0
            return pattern / pattern.sum(1, keepdim=True)

        return change

    expected = [plain_effect(model, row, "L0H0.pattern", cut(row)) for row in range(4)]
    assert effects(model, hw.Edit("L0H0.pattern", hw.Knockout("subject")), executor) == pytest.approx(
        expected, abs=1e-4
    )


def test_activations_at_names(model):
    whole = hw.activations(model, DATA, "L0.mlp")["L0.mlp"]
    span, last = (hw.activations(model, DATA, "L0.mlp", positions=at)["L0.mlp"] for at in ("subject", "subject:last"))
    for row, (start, stop) in enumerate(SPANS):
        torch.testing.assert_close(
            span[row], torch.nn.functional.pad(whole[row, start:stop], (0, 0, 0, 3 - stop + start))
        )
        torch.testing.assert_close(last[row], whole[row, stop - 1])


def test_patching_by_position_lines_up_by_name(model):
    scores = hw.patch(model, DATA, components="L0.resid_pre", by_position=True, positions="subject, subject:last, last")
    table = scores.to_frame()
    assert table.position.tolist() == ["subject", "subject:last", "last"] and "examples" not in table
    assert scores.figures["Patching"].layout.xaxis.ticktext[0] == "23 (subject)"
    together = hw.patch(model, DATA, components="L0.resid_pre", positions="subject")
    assert table.effect[0] == pytest.approx(together["L0.resid_pre"])
    assert table.effect[2] == pytest.approx(0, abs=1e-4)


def test_edited_takes_names_from_its_examples(model):
    edit, data = hw.Edit("L0.mlp", hw.Scale(-2), "subject"), DATA[[0, 3]]
    with torch.no_grad(), hw.edited(model, edit, data=data):
        found = model(data.prompts)[:, -1].log_softmax(1)[:, 9]
        with pytest.raises(hw.InputError, match="must be run on those 2 prompts"):
            model(data.prompts[:, :4])
    table = hw.measure(model, data, edit, metric="logprob").per_example
    assert found.tolist() == pytest.approx((table.baseline - table.effect).tolist(), abs=1e-4)
    with pytest.raises(hw.InputError, match="data=batch"), hw.edited(model, edit):
        model(data.prompts)


@pytest.mark.parametrize(
    ("column", "position", "message"),
    [
        (["2", "9", "2", ""], "x", r"2 of 4 rows \(2, 4\), the text of x, such as '9', is empty or does not occur"),
        ([0, 1, 40, 0], "x", "row 3, x is not the index of a token"),
        (["2", "2", "3", "1"], "x", "could hold token indices or text.*x:index"),
        ([0] * 4, "verb", "there is no 'verb'; choose from subject, place, x"),
        ([0] * 4, "subject+9", r"no example has a token at position subject\+9"),
    ],
)
def test_a_name_that_does_not_fit_is_refused(model, column, position, message):
    with pytest.raises(hw.InputError, match=message):
        hw.ablate_heads(model, DATA.with_columns(x=column), method="zero", positions=position)


def test_only_the_rows_in_hand_need_a_span(model):
    data = DATA.with_columns(x=["2 3", "9", "1 2", "4 5"])
    assert hw.ablate_heads(model, data[[0, 2, 3]], method="zero", positions="x").summary["examples_edited"] == 3


def read(model, folder, *rows):
    lines = [json.dumps({"clean": clean, "answer": "the", "subject": subject}) for clean, subject in rows]
    (folder / "rows.jsonl").write_text("\n".join(lines))
    return hw.read_prompts(folder / "rows.jsonl", model)


def spelt(batch, name):
    spans = batch.described.span(name)[batch.described.rows].tolist()
    return [batch.codec.decode(unpadded(row)[slice(*span)]) for row, span in zip(batch.inputs, spans, strict=True)]


def test_a_span_is_a_whole_word_if_it_can_be_and_never_one_of_two(family, tmp_path):
    model = family("gpt2").model
    batch = read(model, tmp_path, ("Tommy and Tom went to", "Tom"), ("Tom and Tom went to", "Tom"))
    assert batch.described.source.span("subject")[0][0, 0] > 2 and spelt(batch[0], "subject") == [" Tom"]
    with pytest.raises(hw.InputError, match="in row 2, the text of subject, such as 'Tom', occurs more than once"):
        hw.activations(model, batch, "embed", positions="subject")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "gpt2",
        "EleutherAI/pythia-70m",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "google-t5/t5-small",
        "google-bert/bert-base-uncased",
    ],
)
def test_spans_in_real_tokenizers(name, tmp_path):
    model, end = hw.load_pretrained(name), " [MASK]" * ("bert" in name)
    rows = [("Édith Piaf was born in", "Édith Piaf"), ("They say (truly) that Gérard's café is in", "Gérard")]
    rows += [("In 1945, Beats Music was owned by", "Beats Music"), ("In 1945, it was in", "1945")]
    rows += [("中国的首都北京在", "北京"), ("A smile 🙂 in 東京 is", "東京")] * ("t5" not in name)
    batch = read(model, tmp_path, *((clean + end, subject) for clean, subject in rows))
    codec = batch.codec
    for found, (_, subject) in zip(spelt(batch, "subject"), rows, strict=True):
        assert "".join(found.split()) == "".join(codec.decode(codec.plain(subject)).split())


@pytest.mark.slow
def test_the_names_of_the_built_in_data():
    model = hw.load_pretrained("gpt2")
    ioi, years, repeats = (hw.load_dataset(name, model, examples=6) for name in ("ioi", "greater-than", "induction"))
    right, wrong = ([ioi.codec.decode(row) for row in side.tolist()] for side in (ioi.answers, ioi.wrong))
    assert (spelt(ioi, "IO"), spelt(ioi, "S1"), spelt(ioi, "S2")) == (right, wrong, wrong)
    assert [word == " and" for word in spelt(ioi, "S1+1")] == (ioi.columns.order == "BAB").tolist()
    assert spelt(ioi.corrupted(), "S2") == right
    assert spelt(years, "YY") == [years.codec.decode(row) for row in years.wrong.tolist()]
    assert spelt(repeats, "copied") == [repeats.codec.decode(row) for row in repeats.answers.tolist()]


@pytest.mark.parametrize(
    ("task", "text", "expected"),
    [
        ("addition", "491+112", {"a": "491", "plus": "+", "b": "112"}),
        ("max-list", "3 9 1", {"max": "9"}),
        ("max-digits", "12345 12399", {"a": "12345", "b": "12399"}),
        ("sort", "3 9 1 4", {"min": "1", "max": "9"}),
        ("induction", "7 3 9 1 4 3", {"earlier": "3", "copied": "9"}),
        ("modular", "15+72=", {"a": "15", "operator": "+", "b": "72"}),
    ],
)
def test_the_names_of_tasks(task, text, expected):
    task = TASKS[task]()
    batch = task.questions(torch.tensor([task.encode(text)]).numpy())
    labels = batch.labels(batch.inputs[0])
    assert {name: "".join(labels[slice(*batch.described.span(name)[0])]) for name in expected} == expected


def test_a_command_takes_names_and_splits_by_a_column(addition_run, tmp_path, capsys):

    words = [str(addition_run), "--examples", "40", "--metric", "logprob", "--out", str(tmp_path)]
    assert command_lines.command("ablate")([*words, "--positions", "a:last,b:last", "--by", "Carry"]) == 0
    run, table = hw.load(addition_run), pd.read_csv(tmp_path / "by.csv")
    heads = table.component.unique()
    expected = hw.ablate_heads(run.model, run.task.data("test", 40), heads=heads, metric="logprob", positions=[2, 6])
    assert len(heads) == 8 and all(name.startswith("enc.") for name in heads)
    assert table.effect.tolist() == pytest.approx(expected.by("carry").effect.tolist(), abs=1e-5)
    assert "Effects by carry" in (tmp_path / "report.html").read_text()
    assert (
        command_lines.command("ablate")([*words, "--by", "case"]) == 2 and "no column 'case'" in capsys.readouterr().err
    )


@pytest.mark.parametrize("size", [1, 2])
def test_pair_accuracy_compares_whole_answers(model, size):
    right, wrong = (torch.randint(5, (4, size), generator=torch.Generator().manual_seed(n)) + 5 * n for n in (0, 1))
    data = hw.Batch.from_tokens(ROWS, right, wrong=wrong)

    def ahead(row):
        each = [plain_hooks.Example(model, data, row, side[row].tolist()).logprob() for side in (right, wrong)]
        return each[0] > each[1]

    table = hw.ablate(model, data, components="L0.mlp", method="zero", metric="pair_accuracy").per_example
    assert table.baseline.tolist() == [ahead(row) for row in range(4)]
    with plain_hooks.hooked(model, "L0.mlp", torch.zeros_like):
        assert (table.baseline - table.effect).tolist() == [ahead(row) for row in range(4)]
