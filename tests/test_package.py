"""`import headwise` and the `headwise` command."""

import subprocess
import sys

import pytest
from fragile import environment

import headwise as hw
import interp
import tasks
from analyses.cli import opened
from headwise.__main__ import OF_TASKS, main
from tasks.registry import TASKS
from tasks.task import SPLITS
from tasks.training import run_files
from tasks.training.commands import COMMANDS


def test_every_public_name_is_exported():
    for package in (interp, tasks):
        same = [name for name in package.__all__ if name != "generate"]  # hw.generate takes models as well as runs
        assert all(getattr(hw, name) is getattr(package, name) for name in same)
    assert all(callable(getattr(hw, name)) for name in dir(hw)) and not hasattr(hw, "trian")


def test_what_the_commands_know_of_tasks_without_importing_it_is_true():
    assert (tuple(TASKS), SPLITS) == (opened.TASK_NAMES, opened.SPLITS)
    assert set(opened.RUN_FILES) == {run_files.RUN, run_files.RESUME, run_files.HISTORY}
    assert set(OF_TASKS) == {*COMMANDS, "studies"}


def test_one_command_trains_and_analyses(tmp_path, capsys):
    run, out = tmp_path / "run", tmp_path / "out"
    assert main(["train", "max-list", "--set", "steps=2", "pool=64", "--out", run]) == 0
    assert main(["evaluate", run, "--examples", 8]) == main(["ablate", run, "--examples", 8, "--out", out]) == 0
    assert f"headwise ablate {run}" in (out / "report.html").read_text()
    for words, status in (([], 2), (["juggle"], 2), (["--help"], 0), (["studies", "--help"], 0)):
        with pytest.raises(SystemExit, match=str(status)):
            main(words)
    assert "usage: headwise studies" in capsys.readouterr().out


@pytest.mark.slow
def test_a_users_own_tasks_file_harms_only_what_needs_ours(family, tmp_path):
    (tmp_path / "tasks.py").write_text("raise SystemExit('the wrong tasks')")
    script = (
        "import headwise.__main__ as hw\n"
        f"print(hw.main(['report', {str(family('gpt2').folder)!r}, '--data', 'ioi', '--examples', '4']))\n"
        "print(hw.main(['ablate', 'addition']), hw.main(['list']))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment(), capture_output=True, text=True
    )
    assert done.stdout.splitlines()[-2:] == ["0", "2 2"], done.stderr
    assert done.stderr.count("tasks.py hides it; rename that") == 2


@pytest.mark.slow
def test_a_run_is_analysed_without_transformer_lens(addition_run, tmp_path):
    script = (
        f"import sys, headwise.__main__ as hw; hw.main(['report', {str(addition_run)!r}, '--examples', '4'])\n"
        "print('transformer_lens' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment(), capture_output=True, text=True
    )
    assert done.stdout.endswith("report.html\nFalse\n"), done.stderr
