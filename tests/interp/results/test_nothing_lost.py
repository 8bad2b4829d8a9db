"""Only what Headwise wrote is ever replaced or removed."""

import errno
import hashlib
import json
import os
import shutil
from pathlib import Path

import command_lines
import pytest
from fragile import TASK, Fragile
from paths import STORED

import interp
import tasks
from analyses.ablate import ablate_heads
from analyses.circuit import Circuit
from analyses.studies import STUDIES

RUN = STORED / "run-1"
COMMANDS = [
    "analyses.ablate RUN --examples 8 --group L0H0 --prune",
    *(f"analyses.{name} RUN --examples 8" for name in ("patch", "attribute", "attention", "circuit", "report")),
    "analyses.weights RUN",
    "analyses.knockout RUN --examples 8 --to max",
    "analyses.trace RUN --examples 8 --subject max --draws 2",
    "analyses.ablate RUN RUN --examples 8",
    "analyses.ablate RUN --checkpoints --examples 8",
    "analyses.studies attention-constructions --quick",
    f"tasks train {TASK} --set steps=2",
    f"tasks train {TASK} --set steps=2 --overwrite",
    "tasks sweep grid.toml --workers 0 --overwrite",
]


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("grid.toml").write_text(f'task = "{TASK}"\n[set]\nsteps = 2\n')


@pytest.fixture(scope="module")
def scores():
    run = tasks.load(RUN)
    return ablate_heads(run.model, run.task.data("test", 8))


def run(command, out="out"):
    module, *words = (str(RUN) if word == "RUN" else word for word in command.split())
    return command_lines.module_command(module)([*words, "--out", out])


def contents(folder="out"):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def visible(folder="out"):
    return {name for name in contents(folder) if not Path(name).name.startswith(".")}


def put(name, text="mine"):
    (path := Path("out", name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def forbid_work(monkeypatch):
    for name in (
        "analyses.cli.opened.OpenedModel.open",
        "tasks.training.loop.Trainer",
        "analyses.studies.lab.import_module",
    ):
        monkeypatch.setattr(name, lambda *_, **__: pytest.fail("the work began"))


@pytest.mark.parametrize("command", COMMANDS)
def test_a_users_files_under_our_names_stop_a_command_before_it_starts(command, monkeypatch, capsys):
    assert run(command, "ours") == 0
    forbid_work(monkeypatch)
    names = visible("ours")
    for theirs in [names, *([name] for name in names)]:
        for name in theirs:
            put(name)
        assert run(command) == 2
        assert "Headwise did not write" in capsys.readouterr().err
        assert contents() == dict.fromkeys(theirs, b"mine")
        shutil.rmtree("out")


@pytest.mark.parametrize("study", STUDIES)
def test_every_study_checks_before_it_starts(study, monkeypatch):
    forbid_work(monkeypatch)
    put("summary.json", '{"files": []}')
    assert run(f"analyses.studies {study}") == 2
    assert contents() == {"summary.json": b'{"files": []}'}


@pytest.mark.parametrize("command", [COMMANDS[0], *COMMANDS[-4:]])
def test_a_folder_that_cannot_be_written_is_found_before_the_work(command, monkeypatch, capsys):
    def refuse(*_, **__):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    forbid_work(monkeypatch)
    assert run(command, "grid.toml/out") == 2
    monkeypatch.setattr("tempfile.TemporaryFile", refuse)  # no mode stops the superuser
    assert run(command) == 2
    first, second = capsys.readouterr().err.splitlines()
    assert "grid.toml is not a folder" in first and "cannot write to out: Permission denied" in second


def test_the_data_file_is_never_the_output(capsys):
    put("scores.csv", text := "clean,answer\n3 9,9\n4 1,4\n")
    assert run("analyses.ablate RUN --data ./out/../out/scores.csv") == 2
    assert "is an input" in capsys.readouterr().err and contents() == {"scores.csv": text.encode()}


def test_stale_files_go_but_not_an_input_nor_what_the_user_changed_or_saved():
    assert run("analyses.circuit RUN --examples 8") == 0
    put("nodes.csv"), put(".progress/part"), Circuit(["L0H0"]).save("out/hypothesis.json")
    common = {"report.html", "summary.json", "scores.csv", "scores.safetensors"}
    common |= {"nodes.csv", ".progress/part", "hypothesis.json"}
    assert run("analyses.circuit RUN --examples 8 --test out/circuit.json") == 0
    assert visible() == {*common, "circuit.json"}
    assert run("analyses.ablate RUN --examples 8") == 0
    assert visible() == {*common, "classes.csv"}


def test_a_comparison_leaves_no_stale_sub_folder_and_takes_no_other():
    assert run("analyses.patch RUN --examples 8", "out/apart") == 0
    for _ in range(2):
        assert run("analyses.patch RUN --checkpoints --examples 8") == 0
        assert {"step-200/scores.csv", "step-300/scores.csv"} <= visible()
    put("step-300/notes.txt")
    assert run("analyses.patch RUN --examples 8") == 0
    ours = {"report.html", "summary.json", "scores.csv", "scores.safetensors"}
    assert visible() == {*ours, *(f"apart/{name}" for name in ours), "step-300/notes.txt"}
    assert not Path("out/step-200").exists()


@pytest.mark.parametrize("kind", ["scores", "report", "circuit", "run"])
def test_a_save_replaces_its_own_file_until_the_user_edits_it(kind, scores):
    save, name = {
        "scores": (lambda n: ablate_heads(*_small(n)).save("out"), "scores.csv"),
        "report": (lambda n: interp.Report(f"Take {n}", scores).save("out/page.html"), "page.html"),
        "circuit": (lambda n: Circuit([f"L0H{n}"]).save("out/own.json"), "own.json"),
        "run": (lambda n: tasks.train(Fragile, steps=n).save("out", overwrite=True), "history.csv"),
    }[kind]
    path = put(name)
    with pytest.raises(interp.InputError, match=f"{name} in out would be overwritten"):
        save(1)
    assert visible() == {name} and path.read_text() == "mine"
    path.write_text("")  # as a temporary file is
    save(1)
    first = path.read_bytes()
    save(2)
    assert path.read_bytes() != first
    path.write_bytes(path.read_bytes().replace(b"2", b"7").replace(b"H0", b"H7"))
    before = contents()
    with pytest.raises(interp.InputError, match="changed it"):
        save(3)
    assert contents() == before


def _small(size):
    trained = tasks.load(RUN)
    return trained.model, trained.task.data("test", 8 * size)


def test_a_link_or_a_folder_in_the_way_is_the_users(scores):
    Path("out/report.html").mkdir(parents=True)
    Path("out/scores.csv").symlink_to("elsewhere.csv")
    with pytest.raises(interp.InputError, match=r"report\.html, scores\.csv in out"):
        scores.save("out")
    assert Path("out/scores.csv").is_symlink() and not contents()


@pytest.mark.parametrize("moves", [2, 5])
def test_a_write_that_is_cut_short_leaves_the_files_ours(moves, scores, monkeypatch):
    ablate_heads(*_small(2)).save("out")
    allowed, move = iter(range(moves)), Path.replace

    def interrupted(path, target):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return move(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupted)
        scores.save("out")
    put(".report.html.123.tmp", "half a write")
    scores.save("out"), scores.save("calm")
    assert contents() == contents("calm")


def test_a_users_checkpoints_are_neither_removed_nor_read_as_the_runs():
    theirs = [put(f"checkpoints/step-{step}.safetensors") for step in ("500", "10", "0000015", "0000050")]
    assert run(f"tasks train {TASK}") == run(f"tasks train {TASK} --set steps=12 --overwrite") == 0
    assert tasks.load("out").steps == [0, 10, 12]
    tasks.load("out").at(10).save("out", overwrite=True)
    assert tasks.load("out").steps == [0, 10] and not Path("out/checkpoints/step-0000010.safetensors").exists()
    assert [path.read_text() for path in theirs] == ["mine"] * 4


@pytest.mark.parametrize("name", ["checkpoints/resume.safetensors", ".lock", "checkpoints"])
def test_a_users_file_under_the_name_of_a_working_file(name):
    put(name)
    assert run(f"tasks train {TASK} --overwrite") == 2
    assert contents() == {name: b"mine"}


def test_a_list_of_files_cannot_reach_outside_its_folder(scores):
    scores.save("out")
    record = json.loads(Path("out/.output.headwise").read_text())
    record["sha256"]["../grid.toml"] = [hashlib.sha256(Path("grid.toml").read_bytes()).hexdigest()]
    put(".output.headwise", json.dumps(record))
    scores.save("out")
    assert Path("grid.toml").exists()
