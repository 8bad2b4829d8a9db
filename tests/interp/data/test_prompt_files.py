import json

import families
import pandas as pd
import pytest

import interp
from interp import InputError, textfiles
from interp.data.promptfile import Row, read_rows
from interp.data.prompts import encode_rows
from interp.files import csv_bytes
from interp.models.tokens import unpadded

CLEAN = 'clean,corrupt,answer,wrong\n"Tom, then","Sam, then",007,NA\nnull,né,Mary,John\n'
CELLS = [("Tom, then", "007", "Sam, then", "NA"), ("null", "Mary", "né", "John")]
SAVED_AS = {
    "clean": CLEAN,
    "semicolons": "clean;corrupt;answer;wrong\nTom, then;Sam, then;007;NA\nnull;né;Mary;John\n",
    "tabs": "clean\tcorrupt\tanswer\twrong\nTom, then\tSam, then\t007\tNA\nnull\tné\tMary\tJohn",
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "header case": CLEAN.replace("clean,corrupt,answer", "Clean,CORRUPT,Answer "),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "title": "My prompts, clean ones first,,,\n\n" + CLEAN,
    "spaces": 'clean, corrupt, answer, wrong\n"Tom, then", "Sam, then", 007, NA\nnull, né, Mary, John\n',
    "other columns": 'id,wrong,answer,corrupt,clean,\n1,NA,007,"Sam, then","Tom, then",\n2,John,Mary,né,null,\n',
    "fenced": f"```csv\n{CLEAN}```\n",
    "json list": json.dumps(
        [dict(zip(("clean", "answer", "corrupt", "wrong"), x, strict=True)) for x in CELLS], indent=1
    ),
    "json lines": "\n".join(
        json.dumps(dict(zip(("Clean", "answer", "corrupt", "wrong"), cells, strict=True))) for cells in CELLS
    ),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_same_rows(form, tmp_path):
    (tmp_path / "prompts.txt").write_bytes(SAVED_AS[form].encode())
    assert [(r.clean, r.answer, r.corrupt, r.wrong) for r in read_rows(tmp_path / "prompts.txt")] == CELLS


def test_only_a_newline_ends_a_line(tmp_path):
    text = "a\u2028b\x0cc\x85d\ne"
    (tmp_path / "a.csv").write_text(f'clean,answer\n"{text}",x', encoding="utf-8")
    (tmp_path / "a.jsonl").write_text(json.dumps({"clean": text, "answer": "x"}, ensure_ascii=False), encoding="utf-8")
    assert [row.clean for name in ("a.csv", "a.jsonl") for row in read_rows(tmp_path / name)] == [text, text]


def test_a_json_list_is_limited_by_its_rows_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("interp.data.textrecords.MAX_ROWS", 2)
    row = {"Clean": "a", "answer": "b", "notes": {"clean": {"by": "script"}}}
    (tmp_path / "a.json").write_text(json.dumps([row] * 2))
    assert len(read_rows(tmp_path / "a.json")) == 2
    (tmp_path / "a.json").write_text(json.dumps([row] * 3))
    with pytest.raises(InputError, match="limit of 2 rows"):
        read_rows(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"clean,answer\n", "no prompts"),
        (b"prompt,answer\na,b\n", "no `clean` column"),
        (b"clean,answer,corrupted\na,b,c\n", "'corrupted' but none named `corrupt`"),
        (b"clean,answer,Answer\na,b,c\n", "two `answer` columns"),
        (b"clean,answer\nTom, then,b\n", "line 2: there are 3 cells but 2 columns"),
        (b"clean,answer,wrong\na,b,c\na,b,\n", r"row 2 \(line 3\): `wrong` is empty"),
        (b'clean,answer\n"a,b\n', "quoted as a whole"),
        pytest.param(b"clean,answer\n" + b"a" * 131_073 + b",b", "line 2: a cell is longer than the limit", id="long"),
        (b'{"clean": "a", "answer": true}', "must be text"),
        (b'{"clean": "a", "answer": "b"}\n\n{"clean": "a",\n', "line 3: Expecting"),
        ("clean,answer\né,b".encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_cause(content, message, tmp_path):
    (tmp_path / "prompts.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_rows(tmp_path / "prompts.csv")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("prompts.xlsx", b"PK\x03\x04\x14\x00\x08\x08\xb5", "cannot be read as an Excel workbook.* CSV UTF-8"),
        ("prompts.XLS", b"\xd0\xcf\x11\xe0", "an Excel workbook"),
        ("prompts.parquet", b"PAR1\x15\x04\x15\x80", "cannot be read as a Parquet file"),
    ],
)
def test_a_file_that_is_not_text_is_named_for_what_it_is(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_rows(tmp_path / name)


def test_input_past_a_limit_is_refused(tmp_path, family):
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate(textfiles.MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit of 256 MB"):
        read_rows(tmp_path / "large.csv")
    (tmp_path / "long.csv").write_text("clean,answer\n" + "a,b\n" * 1_000_001)
    with pytest.raises(InputError, match="limit of 1,000,000 rows"):
        read_rows(tmp_path / "long.csv")
    with pytest.raises(InputError, match="row 9: the prompt is longer than the model's context of 48"):
        encode_rows([Row("row 9", "Tom " * 60, "Mary")], family("gpt2").model)


@pytest.mark.lens
@pytest.mark.parametrize(("has_bos", "asked"), [(True, True), (True, False), (False, True)])
def test_ids_are_the_tokenizers_own_after_at_most_one_bos(family, has_bos, asked):
    model, words = (family("gpt2") if has_bos else family("gpt2", bos=False)).model, families.tokenizer()
    batch = encode_rows([Row("1", "Tom gave to", "Mary and Sam")], model, bos=asked)
    assert unpadded(batch.prompts[0]) == [0] * (has_bos and asked) + words.encode("Tom gave to")
    assert unpadded(batch.answers[0]) == words.encode(" Mary and Sam")


def test_a_typed_bos_is_not_doubled_and_an_answer_is_the_next_word(family):
    model, words = family("gpt2").model, families.tokenizer()
    batch = encode_rows(
        [Row("1", "Tom to", "Mary"), Row("2", "<s>Tom to", " Mary"), Row("3", "Tom to ", "Mary")], model
    )
    assert batch.prompts.tolist() == [[0, *words.encode("Tom to")]] * 3
    assert batch.answers.tolist() == [words.encode(" Mary")] * 3
    assert encode_rows([Row("1", "Tom to", "Mary")], model, literal=True).answers.tolist() == [words.encode("Mary")]


def test_characters_that_nobody_sees_are_kept_with_a_warning(family):
    model, rows = family("gpt2").model, [Row("row 1", "Tom to", "Mary"), Row("row 2", "Tom\xa0to", "Mary")]
    (warning,) = encode_rows(rows, model).warnings
    assert warning.startswith("1 of 2 prompts") and warning.endswith("row 2.")
    assert unpadded(encode_rows(rows, model).prompts[1])[1:] == families.tokenizer().encode("Tom\xa0to")
    assert not encode_rows(rows[:1], model).warnings
    assert "an answer holds" in encode_rows([Row("row 1", "Tom to", " Mary\u200b")], model).warnings[0]


def test_an_uneven_pair_is_shown_as_tokens(family):
    with pytest.raises(InputError, match=r"row 4: .*clean has 3, \['<s>', 'When', ' Tom'\] and corrupt has 4"):
        encode_rows([Row("row 4", "When Tom", "gave", "When Tom and")], family("gpt2").model)


def test_the_built_in_data_sets_are_what_they_say(family):
    model = family("gpt2").model
    ioi, induction = (interp.load_dataset(name, model, examples=20) for name in ("ioi", "induction"))
    assert ((ioi.prompts == ioi.answers).sum(1) == 1).all()
    assert ((ioi.prompts == ioi.wrong).sum(1) == 2).all()
    assert ((ioi.corrupt == ioi.answers).sum(1) == 2).all()
    for prompt, answer in zip(induction.prompts.tolist(), induction.answers[:, 0].tolist(), strict=True):
        assert prompt[prompt.index(prompt[-1]) + 1] == answer


def test_tokens_reach_a_spreadsheet_as_text():
    table = pd.DataFrame({"token": ["=", "+1", " -", "@x", "7"], "effect": [-1.5] * 5})
    assert csv_bytes(table).decode().split("\n")[1:6] == ["'=,-1.5", "'+1,-1.5", "' -,-1.5", "'@x,-1.5", "7,-1.5"]
