"""The command-line contract."""

import json
import shutil
import sys

import pandas as pd
import pytest
from command_lines import run
from fragile import contents

import analyses
import interp
import tasks
from analyses.ablate import ablate_heads
from analyses.cli.outputs import file_names
from analyses.cli.parser import parser_for
from analyses.cli.techniques import command_names, load_command
from analyses.cli.unused_flags import refuse_unused_flags

TECHNIQUES = ["ablate", "patch", "attribute", "attention", "weights", "circuit", "report", "knockout", "trace"]
SUBJECTS = {"knockout": "--to", "trace": "--subject"}


def parsed(technique, flags=""):
    return parser_for(technique).parse_args(["MODEL", *flags.split()])


@pytest.mark.parametrize("technique", TECHNIQUES)
@pytest.mark.parametrize("kind", ["run", "pretrained"])
def test_every_command_writes_the_three_files(technique, kind, addition_run, family, tmp_path):
    given = [addition_run] if kind == "run" else [family("llama").folder, "--data", "ioi"]
    given += ["--data", "test"] if (technique, kind) == ("weights", "run") else []
    given += [SUBJECTS[technique], "a" if kind == "run" else "IO"] if technique in SUBJECTS else []
    assert run(technique, *given, "--examples", 8, "--out", tmp_path) == 0
    summary, scores = json.loads((tmp_path / "summary.json").read_text()), pd.read_csv(tmp_path / "scores.csv")
    assert {"metric", "baseline", "examples", "executor", "seconds", "versions"} <= summary.keys()
    assert summary["executor"] == (None if technique == "weights" else "engine")
    further = {"trace": ["position"], "circuit": ["exact"]}.get(technique, [])
    assert list(scores) == ["component", "effect", "low", "high", *further]
    # Cross-attention has no previous token to score.
    assert scores.effect.notna().all() or (technique, kind) == ("attention", "run")
    assert set(summary["files"]) <= {"report.html", *file_names(load_command(technique), parsed(technique))}
    assert f"headwise {technique} " in (tmp_path / "report.html").read_text()


def test_the_command_gives_what_the_function_gives(family, tmp_path):
    made = family("gpt2")
    text = "clean,corrupt,answer,wrong\nWhen Tom and Sam,When Sam and Sam,Tom,Sam\nOnce Kate,Once Tom,Kate,Tom"
    (tmp_path / "own.csv").write_text(text)
    flags = ["--method", "zero", "--positions", "-1", "--no-bos", "--out", tmp_path]
    assert run("ablate", made.folder, "--data", tmp_path / "own.csv", *flags) == 0
    batch = interp.read_prompts(tmp_path / "own.csv", made.model, bos=False)
    expected = ablate_heads(made.model, batch, method="zero", positions=-1).to_frame()
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "scores.csv"), expected.iloc[:, :4])


def test_a_tasks_name_is_trained_once_and_pruned(tmp_path, monkeypatch):
    arguments = ["max-list", "--set", "steps=30", "pool=512", "--prune", "--examples", 50, "--out", tmp_path]
    assert run("ablate", *arguments) == 0
    assert pd.read_csv(tmp_path / "pruning.csv").removed.tolist() == [1]
    monkeypatch.setattr("tasks.training.loop.Trainer", None)
    assert run("ablate", *arguments[:4], "--out", tmp_path) == 0
    assert not (tmp_path / "pruning.csv").exists()


def test_a_model_that_fails_does_not_stop_the_rest(addition_run, tmp_path, capsys):
    copy = shutil.copytree(addition_run, tmp_path / "copy")
    assert run("patch", addition_run, tmp_path / "absent", copy, "--examples", 8, "--out", tmp_path / "out") == 2
    assert "1 of 3 failed: absent" in capsys.readouterr().err
    assert set(pd.read_csv(tmp_path / "out" / "comparison.csv").model) == {"addition", "copy"}
    assert (tmp_path / "out" / "copy" / "report.html").exists()


def test_checkpoints_are_analysed_each_as_it_stood(addition_run, tmp_path):
    assert run("ablate", addition_run, "--checkpoints", "--metric", "loss", "--examples", 8, "--out", tmp_path) == 0
    table, earlier = pd.read_csv(tmp_path / "comparison.csv"), tasks.load(addition_run).at(10)
    expected = ablate_heads(earlier.model, earlier.task.data("test", 8), metric="loss").to_frame().effect
    assert table.step.unique().tolist() == [0, 10, 20]
    assert table.effect[table.step == 10].tolist() == pytest.approx(expected.tolist())


@pytest.fixture(scope="module")
def earlier_output(addition_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    assert run("ablate", addition_run, "--examples", 4, "--out", folder) == 0
    return folder


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("no-such-model --data ioi", "cannot load the model 'no-such-model'"),
        ("RUN --group enc.L7H0", "no component 'enc.L7H0'"),
        ("RUN --metric bleu", "invalid choice: 'bleu'"),
        ("RUN --data columns.csv", "no `clean` column"),
        ("RUN --data empty.csv", "empty.csv is empty"),
        ("RUN --data words.csv", "row 1 (line 2): expected a sum"),
        ("RUN --data absent.csv", "neither a file nor one of"),
        ("RUN --data ioi", "needs a decoder-only model"),
        ("RUN --device tpu", "unknown or not available"),
        ("RUN --positions 40", "no example has position 40"),
        ("damaged", "model.safetensors is damaged"),
    ],
)
def test_a_mistake_is_one_message_and_leaves_earlier_output(
    arguments, message, addition_run, earlier_output, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name, text in {"columns": "x,answer\na,b", "empty": "", "words": "clean,answer\na,b"}.items():
        (tmp_path / f"{name}.csv").write_text(text)
    (shutil.copytree(addition_run, tmp_path / "damaged") / "model.safetensors").write_bytes(b"cut")
    before = contents(earlier_output)
    capsys.readouterr()
    assert run("ablate", *arguments.replace("RUN", str(addition_run)).split(), "--out", earlier_output) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line
    assert contents(earlier_output) == before


@pytest.mark.parametrize("technique", ["ablate", "patch", "attribute", "attention"])
@pytest.mark.parametrize("task", ["addition", "sort", "is-sorted"])
def test_a_runs_tensors_give_what_its_hooks_give(technique, task, tmp_path):
    tasks.train(task, out=tmp_path / "run", steps=2, pool=128, progress=False)
    found = []
    for executor in ("engine", "hooks"):
        metric = ["--metric", "logprob"] if technique == "ablate" else []
        assert (
            run(technique, tmp_path / "run", "--examples", 6, "--executor", executor, *metric, "--out", tmp_path) == 0
        )
        found.append(pd.read_csv(tmp_path / "scores.csv").effect)
    pd.testing.assert_series_equal(*found, atol=1e-3)


def test_too_many_examples_are_refused_before_a_model_trains(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tasks.training.loop.train_once", None)
    assert run("ablate", "sort", "--examples", 2_000_001, "--out", tmp_path) == 2
    assert "1 to 2,000,000" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "unused"),
    [
        ("ablate gpt2 --data ioi", ["--literal", "--task a:B", "--drop-unequal", "--keep-together a"]),
        ("patch addition", ["--no-bos", "--dtype bfloat16", "--chat"]),
        ("attention gpt2 --text a --max-tokens 3", ["--examples 5", "--metric kl", "--data ioi", "--by a"]),
        ("attention gpt2", ["--max-tokens 3"]),
        ("weights gpt2", ["--examples 5", "--no-bos"]),
        ("circuit gpt2 --test c.json", ["--method eap", "--steps 2", "--exact 1"]),
        ("circuit gpt2 --method eap --exact 1", ["--steps 2"]),
        ("steer gpt2", ["--steps 2"]),
    ],
)
def test_a_flag_that_does_nothing_is_refused_before_any_work(words, unused, monkeypatch, capsys):
    monkeypatch.setattr("analyses.cli.opened.OpenedModel.open", None)
    for flag in unused:
        assert run(*words.split(), *flag.split()) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith(f"error: {flag.split()[0]} has no effect")


@pytest.mark.parametrize(
    "words",
    [
        "ablate gpt2 --data own.csv --literal --no-bos --reference ioi --checkpoints --workers 2",
        "ablate gpt2 --data ioi --reference own.csv --columns clean=text",
        "ablate gpt2 addition --no-bos --dtype bfloat16 --task a:B",
        "weights gpt2 --data ioi --examples 5",
    ],
)
def test_a_flag_that_any_model_or_file_needs_is_accepted(words):
    technique, *flags = words.split()
    parser = parser_for(technique)
    refuse_unused_flags(load_command(technique), parser, parser.parse_args(flags))


@pytest.mark.parametrize(
    "words",
    [
        "weights gpt2 --metric kl",
        "weights gpt2 --executor hooks",
        "weights gpt2 --by a",
        "attribute gpt2 --metric kl",
        "circuit gpt2 --executor hooks",
        "ablate gpt2 --exam 5",
        "evaluate run --exhaust",
    ],
)
def test_a_command_has_no_abbreviation_and_no_flag_that_it_cannot_use(words, capsys):
    assert run(*words.split()) == 2
    assert "unrecognized arguments" in capsys.readouterr().err


def test_flags_that_conflict_are_refused(addition_run, tmp_path, capsys):
    assert run("patch", addition_run, "--site", "q", "--components", "enc.L0H0", "--out", tmp_path) == 2
    assert "enc.L0H0 is not at --site q" in capsys.readouterr().err


@pytest.mark.parametrize("technique", command_names())
def test_every_flag_has_help(technique, capsys):
    assert run(technique, "--help") == 0
    assert capsys.readouterr().out.startswith(f"usage: headwise {technique} ")
    assert all(action.help and not action.help.startswith(" Default") for action in parser_for(technique)._actions)


SHRINK = '''
from typing import Annotated

import headwise as hw
from analyses.common import options
from analyses.common.commands import Command
from interp.flags import Flag, passed_to


@options.exact_and_documented
def shrink(model, data, *, factor: Annotated[float, Flag()] = 0.5, metric: options.Metric = None):
    """Scale a head.

    Args:
        factor: What is left of it.
    """
    return hw.measure(model, data, [hw.Edit("enc.L0H0", hw.Scale(factor))], metric=metric)


def run(inputs, given):
    return {"scores": shrink(inputs.model, inputs.data(), **passed_to(shrink, given))}


COMMAND = Command("Scale a head.", shrink, run)
'''


def test_a_new_folder_is_a_new_command(addition_run, tmp_path, monkeypatch, request, capsys):
    (tmp_path / "shrink").mkdir()
    (tmp_path / "shrink" / "command.py").write_text(SHRINK)
    monkeypatch.setattr(analyses, "__path__", [*analyses.__path__, str(tmp_path)])
    request.addfinalizer(lambda: [sys.modules.pop(name) for name in ("analyses.shrink", "analyses.shrink.command")])
    assert run("shrink", "--help") == 0
    assert "What is left of it. Default: 0.5." in " ".join(capsys.readouterr().out.split())
    assert "metric: A name such as" in load_command("shrink").function.__doc__

    flags = ["--factor", 0, "--metric", "logprob", "--examples", 8, "--out", tmp_path / "out"]
    assert run("shrink", addition_run, *flags) == 0
    trained = tasks.load(addition_run)
    zeroed = ablate_heads(trained.model, trained.task.data("test", 8), method="zero", metric="logprob")
    assert pd.read_csv(tmp_path / "out" / "scores.csv").effect[0] == pytest.approx(zeroed["enc.L0H0"], abs=1e-5)
