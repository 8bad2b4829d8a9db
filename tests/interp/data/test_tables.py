"""A table gives the same examples however it is held, under whatever names."""

import json

import command_lines
import datasets
import numpy as np
import pandas as pd
import pytest
import torch

import headwise as hw
from interp.data.header import Naming
from interp.data.promptfile import read_rows
from interp.measure.selection import correct_examples
from interp.models.tokens import unpadded

TABLE = pd.DataFrame(
    {
        "Prompt": ["Tom, then", "null", "né à"],
        "target": ["007", "NA", "Mary"],
        "case": ["one", "two", "one"],
        "place": [0, 1, -1],
    }
)
NAMES = {"clean": "prompt", "answer": "target"}


def saved(name, write):
    def save(folder):
        write(folder / name)
        return folder / name

    return save


def workbook(path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"notes": ["about the prompts"]}).to_excel(book, sheet_name="About")
        TABLE.to_excel(book, sheet_name="Prompts", startrow=2, startcol=1)
        book.sheets["Prompts"]["A1"] = "My prompts"


HELD_AS = {
    "DataFrame": lambda _: TABLE,
    "named index": lambda _: TABLE.set_index("Prompt"),
    "categories": lambda _: TABLE.astype({"target": "category", "place": "Int64"}),
    "list": lambda _: TABLE.to_dict("records"),
    "generator": lambda _: iter(TABLE.to_dict("records")),
    "dict of lists": lambda _: TABLE.to_dict("list"),
    "dataset": lambda _: datasets.Dataset.from_dict(TABLE.to_dict("list")),
    "class labels": lambda _: datasets.Dataset.from_dict(TABLE.to_dict("list")).class_encode_column("target"),
    "streamed": lambda _: datasets.Dataset.from_dict(TABLE.to_dict("list")).to_iterable_dataset(),
    "CSV with an index": saved("a.csv", TABLE.to_csv),
    "gzipped lines": saved("a.jsonl.gz", lambda path: TABLE.to_json(path, orient="records", lines=True)),
    "Parquet with an index": saved("a.PARQUET", TABLE.set_axis([7, 3, 9]).to_parquet),
    "xlsx with an index": saved("a.xlsx", TABLE.to_excel),
    "xlsx with a title, on a second sheet": saved("a.xlsx", workbook),
}


@pytest.mark.parametrize("form", HELD_AS)
def test_every_form_gives_the_same_examples(form, family, tmp_path):
    model = family("gpt2").model
    data = hw.read_prompts(HELD_AS[form](tmp_path), model, columns=NAMES)
    texts = [data.codec.decode(unpadded(p) + unpadded(a)) for p, a in zip(data.prompts, data.answers, strict=True)]
    assert texts == ["<s>Tom, then 007", "<s>null NA", "<s>né à Mary"]
    assert list(data.columns.case) == list(TABLE.case) and {*data.columns} == {*TABLE, *NAMES}
    stream = hw.activations(model, data, "embed")["embed"]
    expected = [stream[0, 0], stream[1, 1], stream[2, len(unpadded(data.prompts[2])) - 1]]
    assert torch.equal(hw.activations(model, data, "embed", positions="place")["embed"], torch.stack(expected))


@pytest.mark.parametrize(
    ("names", "suggested"),
    [
        ("prompt,top_answer,correct_token", {"clean": "prompt", "answer": "correct_token"}),
        ("id,prompt,attribute,subject", {"clean": "prompt", "answer": "attribute"}),
        (
            "clean_prefix,patch_prefix,clean_answer,patch_answer",
            {"clean": "clean_prefix", "answer": "clean_answer", "corrupt": "patch_prefix", "wrong": "patch_answer"},
        ),
        (
            "sentence_good,sentence_bad,prefix,word_good,word_bad",
            {"clean": "prefix", "answer": "word_good", "wrong": "word_bad"},
        ),
    ],
)
def test_without_a_mapping_the_error_lists_the_columns_and_suggests_one(names, suggested):
    with pytest.raises(hw.InputError) as refusal:
        read_rows([dict.fromkeys(names.split(","), "a")])
    assert all(repr(name) in str(refusal.value) for name in names.split(","))
    assert str(refusal.value).endswith(f"columns={suggested!r}")


def test_a_column_under_our_name_gives_way_to_the_one_that_is_mapped():
    (row,) = read_rows([{"clean": "a", "answer": "b", "gold": "c", "wrong": "d"}], Naming.of("answer=gold,wrong="))
    assert (row.answer, row.wrong) == ("c", None)
    assert row.others == {"answer_column": "b", "gold": "c", "wrong_column": "d"}


def test_numbers_are_spelt_as_typed_or_with_a_warning(tmp_path):
    (tmp_path / "a.json").write_text('[{"clean": "a", "answer": 3.10}]')
    assert read_rows(tmp_path / "a.json")[0].answer == "3.10"
    whole, fractions = (read_rows(pd.DataFrame({"clean": ["a"], "answer": [x]}))[0] for x in (np.int64(7), 7.0))
    assert (whole.answer, whole.notes, fractions.answer) == ("7", (), "7") and "floating-point" in fractions.notes[0]


def test_a_second_sheet_that_fits_is_named(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        TABLE.to_excel(book, sheet_name="train")
        TABLE[:1].to_excel(book, sheet_name="test")
    rows = read_rows(tmp_path / "a.xlsx", Naming.of(NAMES))
    assert len(rows) == 3 and "Only the sheet 'train'" in rows[0].notes[0]


@pytest.mark.parametrize(
    ("table", "columns", "message"),
    [
        (TABLE, {"prompt": "clean", "target": "answer"}, "ours come first, as in columns={'clean': 'prompt'"),
        (TABLE, {"clean": "promt", "answer": "target"}, "no `promt` column.*'clean': 'Prompt'"),
        (TABLE, "prompt", "write the columns as in"),
        (TABLE.assign(target=["a", None, "b"]), NAMES, r"row 2 \(index 1\): `answer` \(the column 'target'\) is empty"),
        (TABLE.assign(target=pd.Timestamp("2020-01-02")), NAMES, "must be text"),
        (TABLE[:0], NAMES, "has no prompts"),
        (["a prompt"], None, "expected a dict"),
        ({"clean": "a", "answer": "b"}, None, "write a single row as"),
        (7, None, "takes a file's path, a DataFrame"),
        (datasets.DatasetDict(test=datasets.Dataset.from_dict({"a": [1]})), None, r"dataset\['test'\]"),
    ],
)
def test_a_mistake_is_refused(table, columns, message, family):
    with pytest.raises(hw.InputError, match=message):
        hw.read_prompts(table, family("gpt2").model, columns=columns)


@pytest.mark.parametrize("form", ["DataFrame", "list", "Parquet with an index", "xlsx with an index"])
def test_too_many_rows_are_refused(form, tmp_path, monkeypatch):
    monkeypatch.setattr("interp.data.tables.MAX_ROWS", 2)
    with pytest.raises(hw.InputError, match="limit of 2 rows"):
        read_rows(HELD_AS[form](tmp_path), Naming.of(NAMES))


PAIRS = [
    {"clean": "Tom and Mary", "corrupt": "Tom and John", "answer": "went", "wrong": "to", "case": "a"},
    {"clean": "Tom and Mary", "corrupt": "Tom and Mary and John", "answer": "went", "wrong": "to", "case": "b"},
    {"clean": "Tom and John", "corrupt": "Tom and Mary", "answer": "to", "wrong": "went", "case": "c"},
]


def test_unequal_pairs_are_dropped_only_if_asked_and_are_named(family):
    model = family("gpt2").model
    with pytest.raises(hw.InputError, match=r'row 2 .*unequal="drop"'):
        hw.read_prompts(PAIRS, model)
    data, rest = hw.read_prompts(PAIRS, model, unequal="drop"), hw.read_prompts(PAIRS[::2], model)
    assert torch.equal(data.corrupt, rest.corrupt)
    assert (list(data.columns.case), list(data.columns.source_row)) == (["a", "c"], [1, 3])
    assert any("Left out row 2" in text for text in hw.ablate_heads(model, data, method="zero").warnings)


@pytest.mark.parametrize("wrong", [False, True])
@torch.no_grad()
def test_only_correct_keeps_what_hugging_face_gets_right(wrong, family):
    found = family("gpt2")
    words, rows = found.model.tokenizer, []
    names = ["Mary", "John", "Tom", "Sam", "and", "the", "a", "to"]
    for number, name in enumerate(names):
        logits = found.original(torch.tensor([words.encode(f"Tom and {name}")])).logits[0, -1]
        best, other = int(logits.argmax()), words.encode(f" {names[number - 1]}")[0]
        rows.append({"ids": words.encode(f"Tom and {name}"), "pair": (best, other)[:: 1 if number % 3 else -1]})
    data = hw.Batch.from_tokens(
        [row["ids"] for row in rows],
        [row["pair"][0] for row in rows],
        wrong=[row["pair"][1] for row in rows] if wrong else None,
    )
    kept = correct_examples(found.model, lambda _: data)
    assert kept.columns.source_row.tolist() == [2, 3, 5, 6, 8] and "Kept 5 of 8 examples" in kept.warnings[-1]
    assert torch.equal(kept.answers, data.answers[[1, 2, 4, 5, 7]])


def test_a_command_takes_a_file_as_it_is(family, tmp_path, capsys):
    found, path = family("gpt2"), tmp_path / "pairs.parquet"
    swapped = [row | {"answer": row["wrong"], "wrong": row["answer"]} for row in PAIRS]
    pd.DataFrame(PAIRS + swapped).rename(columns={"clean": "my prompt"}).to_parquet(path)
    words = [str(found.folder), "--data", str(path), "--method", "zero", "--out", str(tmp_path / "out")]
    assert command_lines.command("ablate")(words) == 2 and "--columns 'clean=my prompt," in capsys.readouterr().err
    words += ["--columns", "clean=my prompt"]
    assert command_lines.command("ablate")(words) == 2 and "--drop-unequal" in capsys.readouterr().err
    assert (
        command_lines.command("ablate")([*words, "--drop-unequal", "--only-correct", "--metric", "pair_accuracy"]) == 0
    )
    summary, said = json.loads((tmp_path / "out" / "summary.json").read_text()), capsys.readouterr().out
    assert (summary["examples"], summary["baseline"]) == (2, 1)  # of each pair and its swap, one is right
    assert "Left out 2 of 6 rows (2, 5)" in said and "Kept 2 of 4" in said


def test_a_report_numbers_rows_as_the_table_does_and_lists_a_copy_once(family):
    model = family("gpt2").model
    data = hw.read_prompts([PAIRS[1], PAIRS[0], PAIRS[0], PAIRS[1], PAIRS[2]], model, unequal="drop")
    scores = hw.ablate(model, data, components="L0H0,L1N3", method="zero")
    listed = [view.frame for view in scores.views if "row" in getattr(getattr(view, "frame", None), "columns", ())]
    assert len(listed) == 3 and all({*table.row} <= {2, 3, 5} for table in listed)
    (ends,) = (table for table in listed if "among" in table)
    assert sorted(zip(ends.row, ends.input, strict=True)) == [(2, "Tom and Mary"), (5, "Tom and John")]
    with pytest.raises(hw.InputError, match="no position 9 in 3 of 3 rows \\(2, 3, 5\\)"):
        hw.activations(model, data, "embed", positions=9)
