import json

import pytest

import interp


@pytest.fixture
def read(tmp_path):
    """read(model, *rows) writes the rows to a file of prompts, and reads it."""

    def read(model, *rows, columns=("clean", "answer", "wrong", "corrupt"), **options):
        lines = [json.dumps(dict(zip(columns, row, strict=False))) for row in rows]
        (tmp_path / "prompts.jsonl").write_text("\n".join(lines))
        return interp.read_prompts(tmp_path / "prompts.jsonl", model, **options)

    return read
