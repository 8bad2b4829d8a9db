"""Records as people save them: under a key, nested, with lists for answers, and in two files."""

import json

import pandas as pd
import pytest
import torch

import headwise as hw
from analyses.cli.run import run_command
from headwise import InputError
from interp.data.header import Naming
from interp.data.pairing import read_paired_rows
from interp.data.promptfile import read_rows

ROWS = [{"clean": "Tom gave", "answer": "007"}, {"clean": "Sam took", "answer": "NA"}]
FRAME = pd.DataFrame(ROWS)
OBJECTS = {
    "a list under a key": {"name": "toy", "templates": ["{} gave"], "prompts": ROWS},
    "deeper": {"data": {"test": ROWS}, "authors": [{"name": "x"}]},
    "a list for each column": FRAME.to_dict("list"),
    "columns under a key": {"name": "toy", "data": FRAME.to_dict("list")},
    "columns under the only key": {"data": FRAME.to_dict("list")},
    "rows by name": {"first": ROWS[0], "second": ROWS[1]},
    **{orient: json.loads(FRAME.to_json(orient=orient)) for orient in ("columns", "index", "split", "table")},
}


def saved(tmp_path, value, indent=None, name="a.json"):
    (tmp_path / name).write_text(json.dumps(value, indent=indent))
    return tmp_path / name


def texts(rows):
    return [{"clean": row.clean, "answer": row.answer} for row in rows]


@pytest.mark.parametrize("form", OBJECTS)
def test_an_object_that_holds_a_table(form, tmp_path):
    for indent in (None, 2):
        assert texts(read_rows(saved(tmp_path, OBJECTS[form], indent))) == ROWS
    assert texts(read_rows(OBJECTS[form])) == ROWS


def test_an_object_that_is_one_row(tmp_path):
    row = {**ROWS[0], "notes": [{"clean": "no", "answer": "row"}]}
    assert texts(read_rows(saved(tmp_path, row, 2))) == ROWS[:1]


def test_of_several_tables_the_user_chooses(tmp_path):
    path = saved(tmp_path, {"train": ROWS[:1], "more": {"test": ROWS[1:]}}, 2)
    with pytest.raises(InputError, match=r"several tables, 'train', 'more.test'; choose one, as in records="):
        read_rows(path)
    assert texts(read_rows(path, Naming.of(None, records="more.test"))) == ROWS[1:]
    with pytest.raises(InputError, match=r"no table under the key 'dev'; it has 'train', 'more.test'"):
        read_rows(path, Naming.of(None, records="dev"))
    with pytest.raises(InputError, match=r"has no `clean` column; it has 'subject', 'object'.*template="):
        read_rows(saved(tmp_path, {"name": "x", "samples": [{"subject": "a", "object": "b"}]}))


def test_a_fault_in_an_indented_object_is_placed(tmp_path):
    (tmp_path / "a.json").write_text('{\n "prompts": [\n  {"clean": "a" "answer": "b"}\n ]\n}')
    with pytest.raises(InputError, match="line 3: Expecting ',' delimiter"):
        read_rows(tmp_path / "a.json")


EDITS = [
    {"id": 1, "rewrite": {"prompt": "{} gave to", "subject": "Tom", "true": {"str": "Mary"}}, "more": [{"q": "a"}]},
    {"id": 2, "rewrite": {"prompt": "So {} took", "subject": "Sam", "true": {"str": "Kate"}}, "more": [{"q": "b"}]},
]


@pytest.mark.parametrize("form", ["json", "list", "frame", "parquet"])
def test_nested_fields(form, tmp_path, family):
    source = {"json": saved(tmp_path, EDITS), "list": EDITS, "frame": pd.DataFrame(EDITS)}.get(form)
    if form == "parquet":
        pd.DataFrame(EDITS).to_parquet(source := tmp_path / "a.parquet")
    columns = {"clean": "rewrite.prompt", "answer": "rewrite.true.str", "wrong": "more.0.q"}
    batch = hw.read_prompts(source, family("gpt2").model, columns=columns)
    assert batch.columns.clean.tolist() == ["Tom gave to", "So Sam took"]
    assert batch.columns.answer.tolist() == ["Mary", "Kate"] and batch.columns.rewrite[0] == EDITS[0]["rewrite"]
    assert [batch.codec.decode(row[row >= 0].tolist()) for row in batch.wrong] == [" a", " b"]
    assert torch.equal(batch.described.span("subject"), batch.described.span("rewrite.subject"))


def test_a_nested_number_keeps_its_spelling(tmp_path):
    (tmp_path / "a.json").write_text('[{"clean": "a", "target": {"value": 3.10}}]')
    assert read_rows(tmp_path / "a.json", Naming.of("answer=target.value"))[0].answer == "3.10"


@pytest.mark.parametrize(
    ("row", "columns", "message"),
    [
        (EDITS[0], "clean=rewrite.prompt,answer=rewrite.true", "name one of its fields: rewrite.true.str"),
        (EDITS[0], "clean=more", "name one of its fields: more.0.q"),
        (EDITS[0], "clean=rewrite.promt", "perhaps columns={'clean': 'rewrite.prompt'"),
        ({"clean": ["a", "b"], "answer": "c"}, None, "such as clean.0"),
        ({"clean": "a", "answer": "b", "wrong": ["c", "d"]}, None, "such as wrong.0"),
        ({"clean": "a", "answer": [4, 17]}, None, "several answers or the token ids of one"),
    ],
)
def test_a_cell_that_is_not_text_names_the_choices(row, columns, message):
    with pytest.raises(InputError, match=message):
        read_rows([row], Naming.of(columns))


@pytest.mark.parametrize("form", ["list", "parquet", "csv of lists", "csv of arrays", "csv of json"])
def test_answers_that_are_lists(form, tmp_path):
    frame = pd.DataFrame({"clean": ["a", "b"], "answer": [[" blue"], ["it's", "é"]], "wrong": [["x"], ["y"]]})
    frame.to_parquet(tmp_path / "a.parquet")
    as_text = {"csv of arrays": pd.read_parquet(tmp_path / "a.parquet"), "csv of json": frame.map(json.dumps)}
    as_text.get(form, frame).assign(clean=frame.clean).to_csv(tmp_path / "a.csv")
    rows = read_rows(
        {"list": frame.to_dict("records"), "parquet": tmp_path / "a.parquet"}.get(form, tmp_path / "a.csv")
    )
    assert [(row.answer, row.other_answers, row.wrong) for row in rows] == [(" blue", (), "x"), ("it's", ("é",), "y")]
    assert ("read as lists" in str(rows[0].notes)) == form.startswith("csv")


def test_code_that_looks_like_a_list_stays_text():
    rows = [{"clean": "f(1) ==", "answer": "['a', 'b']"}, {"clean": "f(2) ==", "answer": "3"}]
    assert read_rows(rows)[0].answer == read_rows(rows[:1], literal=True)[0].answer == "['a', 'b']"


CLEAN = pd.DataFrame({"prompt": ["Tom gave", "Sam gave"], "answer": ["a", "b"], "who": ["Tom", "Sam"], "id": [1, 2]})
TWINS = CLEAN.assign(prompt=["Mary gave", "Kate gave"], who=["Mary", "Kate"])


def test_corrupt_prompts_in_a_second_table():
    rows = read_paired_rows(CLEAN, TWINS, Naming.of("clean=prompt"))
    assert [(row.clean, row.corrupt, row.wrong) for row in rows] == [
        ("Tom gave", "Mary gave", None),
        ("Sam gave", "Kate gave", None),
    ]
    assert rows[0].others["corrupt_who"] == "Mary" and "corrupt_id" not in rows[0].others
    renamed = TWINS.rename(columns={"prompt": "text"}).assign(answer=["c", "d"])
    rows = read_paired_rows(CLEAN, renamed, Naming.of("clean=prompt,corrupt=text"))
    assert [(row.corrupt, row.wrong) for row in rows] == [("Mary gave", "c"), ("Kate gave", "d")]
    assert read_paired_rows(CLEAN, renamed, Naming.of("clean=prompt,corrupt=text,wrong="))[0].wrong is None
    assert read_paired_rows(CLEAN, TWINS, Naming.of(None, template="So {who} took"))[1].corrupt == "So Kate took"


@pytest.mark.parametrize(
    ("twins", "message"),
    [
        (TWINS[:1], "there are 2 prompts but 1"),
        (TWINS[::-1], "another order: id is '2'.*Sort both tables by id"),
        (CLEAN, "the same prompts"),
        (TWINS.rename(columns={"prompt": "text"}), "it has 'text'.*'corrupt': 'COLUMN'"),
    ],
)
def test_a_second_table_that_does_not_pair_up_is_refused(twins, message):
    with pytest.raises(InputError, match=message):
        read_paired_rows(CLEAN, twins, Naming.of("clean=prompt"))


def test_the_command_line_reads_as_python_does(tmp_path, family, capsys):
    made = family("gpt2")
    names = ["Tom", "Sam", "Mary", "Kate", "John"]
    tables = {"train": [], "test": [{"who": {"name": name}, "to": [name, "a"]} for name in names]}
    twins = [{"who": {"name": name}} for name in [*names[1:], names[0]]]
    clean = saved(tmp_path, tables | {"train": tables["test"][:1]}, 2)
    corrupt = saved(tmp_path, twins, name="b.json")
    flags = ["--data", str(clean), "--corrupt", str(corrupt), "--records", "test", "--template", r"{name}\ngave to"]
    flags += ["--columns", "answer=to", "--shots", "1", "--seed", "3", "--keep-unequal", "--positions", "last"]
    assert run_command("patch", [str(made.folder), *flags, "--out", str(tmp_path / "out")]) == 0, capsys.readouterr()
    options = {"records": "test", "template": "{name}\ngave to", "shots": 1, "seed": 3, "unequal": "keep"}
    data = hw.read_prompts(clean, made.model, columns={"answer": "to"}, corrupt=corrupt, **options)
    expected = hw.patch(made.model, data, positions="last").to_frame().effect
    assert hw.Scores.load(tmp_path / "out").to_frame().effect.tolist() == pytest.approx(expected.tolist(), abs=1e-4)


def test_metadata_with_a_field_of_the_template_is_not_taken_for_the_rows(tmp_path):
    rows = [{"entity": {"name": name}, "answers": {"text": [city]}} for name, city in (("Peru", "Lima"), ("Mali", "B"))]
    path = tmp_path / "capitals.json"
    path.write_text(json.dumps({"info": {"name": "capitals", "authors": [{"name": "A"}]}, "data": {"test": rows}}))
    for records in (None, "test"):
        found = read_rows(path, Naming.of({"answer": "answers.text"}, template="In {name},", records=records))
        assert [(row.clean, row.answer) for row in found] == [("In Peru,", "Lima"), ("In Mali,", "B")]
    with pytest.raises(InputError, match=r'records="data\.test"'):
        read_rows(path, Naming.of(None))
    with pytest.raises(InputError, match=r"no item 1 in `answers\.text`"):
        read_rows(path, Naming.of({"answer": "answers.text.1"}, template="In {name},", records="test"))
