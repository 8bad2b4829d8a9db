"""The code of docs/own-task.md, run in a folder outside the repository."""

import json
import re
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pandas as pd
import pytest
from paths import ROOT

import tasks
from headwise.__main__ import main
from interp.errors import InputError

PAGE = (ROOT / "docs" / "own-task.md").read_text()
TASK, SCRIPT, LENS_SCRIPT = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
(SHELL,) = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
COMMANDS = [shlex.split(line) for line in SHELL.splitlines()]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    (tmp_path / "reverse.py").write_text(TASK)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("reverse", None)


def run_command(words):
    """As a new process would: without the task's module."""
    sys.modules.pop("reverse", None)
    assert words[0] == "headwise"
    return main(words[1:])


def test_the_page_trains_and_analyses_from_python(capsys):
    exec(SCRIPT, {})
    accuracy, answers = capsys.readouterr().out.splitlines()[-2:]
    assert float(accuracy) > 0.99 and answers == "['4 1 9 3']"
    scores = pd.read_csv("out/heads/scores.csv")
    assert scores.component.tolist() == ["L0H0", "L0H1"]
    assert json.loads(Path("out/heads/summary.json").read_text())["baseline"] == pytest.approx(float(accuracy))


@pytest.mark.lens
def test_the_page_trains_from_transformer_lenss_config(capsys):
    script = LENS_SCRIPT
    if not version("transformer-lens").startswith("3."):
        script = script.replace("HookedTransformerConfig", "TransformerBridgeConfig")
    exec(script, {"__name__": __name__})
    assert capsys.readouterr().out.splitlines()[-1] == "['4 1 9 3']"


@pytest.mark.slow
def test_the_page_trains_and_analyses_from_the_command_line(capsys):
    train, *others = COMMANDS
    script = Path(sys.executable).with_name(train[0])
    subprocess.run([script, *train[1:]], check=True)  # a real process finds the file in its working folder
    printed = []
    for words in others:
        assert run_command(words) == 0
        printed.append(capsys.readouterr().out)
    assert json.loads(printed[0])["accuracy"] > 0.99 and printed[1] == "7 4 1 9 3\n"
    assert json.loads(Path("out/reverse/summary.json").read_text())["baseline"] > 0.99


def test_opening_a_run_imports_nothing_unasked(capsys):
    tasks.train("reverse:Reverse", length=5, steps=1, out="runs/reverse", progress=False)
    del sys.modules["reverse"]
    Path("reverse.py").write_text(TASK + "\nopen('imported', 'w').close()\n")
    with pytest.raises(InputError, match='pass task="reverse:Reverse"'):
        tasks.load("runs/reverse")
    for words in COMMANDS[1:]:
        place = words.index("--task")
        assert run_command(words[:place] + words[place + 2 :]) == 2
        assert "--task reverse:Reverse" in capsys.readouterr().err
    assert not Path("imported").exists()
    assert tasks.load("runs/reverse", task="reverse:Reverse").task.length == 5
    assert Path("imported").exists()
