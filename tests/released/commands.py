"""Command lines: every flag, in each spelling, with the exit status and the files that are written."""

import contextlib
import io
import json
import re
import runpy
import shlex
import sys
import warnings
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock

from released import record
from released.record import ANY, EXACT, TRAINED, add

ANALYSES = ("ablate", "patch", "attribute", "attention", "weights", "circuit", "report")
STUDIES = (
    "addition max-list max-digits is-sorted memorize modular grokking sort induction attention-constructions "
    "translation"
)
LINES = []
"""Every line that must succeed."""


def execute(line):
    """The status, output and errors of `MODULE ARGUMENTS` through `main`, or of `-m MODULE ARGUMENTS` as a script."""
    module, *arguments = shlex.split(line.removeprefix("-m "))
    module += ".__main__" * (module in ("tasks", "analyses.studies"))
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), warnings.catch_warnings(action="ignore"):
        try:
            if line.startswith("-m "):
                with mock.patch.object(sys, "argv", [module, *arguments]):
                    runpy.run_module(module, run_name="__main__")
                status = 0
            else:
                status = import_module(module).main(arguments)
        except SystemExit as stop:
            status = stop.code or 0
    return status, out.getvalue(), err.getvalue()


@contextlib.contextmanager
def _cluster():
    """A scheduler and one worker, in this process."""
    import pytest

    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, processes=False, protocol="tcp://", **local
    ) as own:
        yield own.scheduler_address


def _observe(line, inputs, *, status=0, values=True, printed=None, before=None, only=None):
    if before:
        before(inputs)
    with _cluster() if "ADDRESS" in line else contextlib.nullcontext("") as address:
        found, out, err = execute(line.replace("ADDRESS", address))
    assert found == status, f"status {found}: {err}"
    files = record.folder(Path("out"), values=values)
    files = {name: content if only is None or re.search(only, name) else ANY for name, content in files.items()}
    return {"files": files} | ({"printed": printed(out)} if printed else {})


def command(name, *lines, tolerance=EXACT, quick=1, **options):
    """Lines that must all have one result. Only files whose names match `only` have their contents compared."""
    LINES.extend(lines)
    add(f"cli-{name}", {line: partial(_observe, line, **options) for line in lines}, tolerance=tolerance, quick=quick)


ABLATE = "analyses.ablate runs/decoder --examples 24"
MAIN = r"scores\.csv|summary\.json"

command(
    "ablate",
    "analyses.ablate runs/max-list",
    "-m analyses.ablate runs/max-list",
    "analyses.ablate runs/max-list --out out/ablate --data test --method mean --components heads --seed 0 --device cpu",
    "analyses.ablate --executor auto --metric accuracy --examples 1000 runs/max-list",
)
command(
    "ablate-options",
    f"{ABLATE} --metric logprob --method zero --components L0H1,L1.mlp --seed 2 --data validation --out out/a",
    "analyses.ablate --examples=24 --metric=logprob --method=zero runs/decoder --components=L0H1,L1.mlp --seed=2 "
    "--data=validation --out=out/a",
    f"{ABLATE} --seed 1 --metric logprob --method zero --components 'L0H1, L1.mlp' --seed 2 --data validation "
    "--out out/a/",
)
command(
    "ablate-positions",
    *(f"{ABLATE} --metric loss --positions {text}" for text in ("3,4", "3 4", "'3 4'", "'3, 4'")),
    f"{ABLATE} --metric loss --positions=3,4",
    "analyses.ablate --positions 3 4 --metric loss runs/decoder --examples 24",
    only=MAIN,
)
command(
    "ablate-last",
    *(f"{ABLATE} --metric kl --positions{text}" for text in (" -1", " last", "=-1")),
    quick=3,
    only=MAIN,
)
command(
    "ablate-negative",
    *(f"{ABLATE} --positions{text} --metric logit_diff --method zero" for text in (" -2 -1", "=-2,-1", " -2 last")),
    only=MAIN,
)
command("ablate-mixed", *(f"{ABLATE} --positions {text}" for text in ("1,-1", "1,last", "1 -1")), only=MAIN)
command(
    "abbreviations",
    f"{ABLATE} --positions 3 --components mlps",
    "analyses.ablate runs/decoder --example 24 --position 3 --component mlps",
    quick=2,
    only=MAIN,
)
command(
    "ablate-groups",
    f"{ABLATE} --group L0H0,L1H1 --group L0H1,L0.mlp --method resample",
    "analyses.ablate --group=L0H0,L1H1 runs/decoder --examples 24 --method resample --group=L0H1,L0.mlp",
)
command("ablate-prune", f"{ABLATE} --prune", "analyses.ablate --prune runs/decoder --examples 24")
command("ablate-reference-split", f"{ABLATE} --reference validation --components all --executor hooks", only=MAIN)
command(
    "ablate-files",
    "analyses.ablate runs/decoder --data digits.csv --reference reference.jsonl --examples 12 --executor engine",
    only=MAIN,
)
command("ablate-screen", f"{ABLATE} --screen 4 --metric logprob", only=MAIN)
command(
    "ablate-own-run",
    "analyses.ablate runs/decoder --task released.own:Reverse --set length=3 --metric logprob",
    "analyses.ablate --set=length=3 --task=released.own:Reverse --metric logprob runs/decoder",
    only=MAIN,
)
command(
    "ablate-trained-by-name",
    "analyses.ablate released.own:Reverse --metric loss --examples 16 --seed 1 --set steps=3 lr=0.02",
    "analyses.ablate released.own:Reverse --set steps=3 --metric loss --examples 16 --seed 1 --set lr=0.02",
    "analyses.ablate --set steps=3 lr=0.02 --metric loss --examples 16 --seed 1 released.own:Reverse",
    only=MAIN,
    tolerance=TRAINED,
)
command("ablate-built-in-by-name", "analyses.ablate max-list --set steps=2 pool=64 --examples 16", values=False)
command("ablate-pretrained", "analyses.ablate gpt2 --data prompts.csv --no-bos --literal --method zero", only=MAIN)
command(
    "ablate-dataset",
    "analyses.ablate gpt2 --data greater-than --examples 8 --metric prob_diff --method zero",
    only=MAIN,
)

SEVERAL = "runs/decoder runs/classifier"
command(
    "several-models",
    f"analyses.ablate {SEVERAL} --examples 16 --metric logprob",
    f"analyses.ablate --examples 16 --metric logprob {SEVERAL}",
    f"analyses.ablate --examples 16 --metric logprob -- {SEVERAL}",
    only=r"^ablate/[^/]*$|scores\.csv",
)
command(
    "checkpoints-elsewhere",
    "analyses.patch runs/max-list --checkpoints --examples 16 --workers 1",
    "analyses.patch runs/max-list --checkpoints --examples 16 --scheduler ADDRESS",
    only=r"scores\.csv",
    quick=0,
)
command("one-model-fails", "analyses.ablate runs/decoder runs/missing --examples 16", status=2, values=False)
command("checkpoints", f"{ABLATE} --checkpoints --metric logprob", only=r"^ablate/[^/]*$|scores\.csv", quick=0)

PATCH = "analyses.patch runs/decoder --examples 24"
command("patch", f"-m {PATCH}", f"{PATCH} --site head --direction denoise")
command(
    "patch-by-position",
    f"{PATCH} --site resid_pre --by-position --positions 2,3 --direction noise",
    "analyses.patch --by-position runs/decoder --examples 24 --site=resid_pre --direction=noise --positions 2 3",
)
command("patch-components", f"{PATCH} --components L0H1.v,L1.mlp --screen 2 --metric logprob --seed 1")
command("patch-to-logits", f"{PATCH} --to logits --executor hooks")
command("patch-to-inputs", "analyses.patch gpt2 --data prompts.csv --to L1H0.q,L1H1.v")
command(
    "attribute",
    "-m analyses.attribute runs/decoder --examples 24 --method zero",
    "analyses.attribute --method=zero runs/decoder --examples 24",
)
command(
    "attention",
    "-m analyses.attention runs/decoder --examples 24 --tokens odd=1,3,5 --tokens zero=0 --score zero "
    "--heads L0H0,L1H1",
    "analyses.attention --tokens=odd=1,3,5 runs/decoder --examples 24 --tokens=zero=0 --score=zero --heads=L0H0,L1H1",
)
command(
    "attention-text",
    "analyses.attention gpt2 --text 'Anna met Paul and Anna' --text 'Mark saw Kevin, and Mark' --max-tokens 2",
    "analyses.attention '--text=Anna met Paul and Anna' '--text=Mark saw Kevin, and Mark' gpt2 --max-tokens=2",
    values=False,
    printed=lambda out: record.folder(Path("out"))["attention/scores.csv"]["effect"],
)
command("weights", "-m analyses.weights runs/decoder --heads L0H1", "analyses.weights --heads=L0H1 runs/decoder")
command(
    "circuit",
    "-m analyses.circuit runs/decoder --examples 24 --steps 2 --exact 3 --faithfulness 0.8",
    "analyses.circuit --method eap-ig --steps=2 --exact=3 --faithfulness=.8 runs/decoder --examples 24",
    only=r"\.json|scores|exact",
)
command("circuit-eap", "analyses.circuit runs/max-list --method eap", only=MAIN)
command("circuit-test", "analyses.circuit runs/decoder --test hypothesis.json")
command("report", "-m analyses.report runs/encoder-decoder --examples 24 --method zero")
command("report-pretrained", "analyses.report gpt2 --data prompts.csv", only=MAIN, quick=0)

command("list", "tasks list", "-m tasks list", printed=lambda out: dict.fromkeys(re.findall(r"\w+=[\w.]+", out), True))
TRAIN = "tasks train released.own:Reverse"
command(
    "train",
    f"{TRAIN} --out out/run --seed 1 --set length=3 steps=4 checkpoint_every=2 clip=none",
    f"{TRAIN} --set length=3 --set steps=4 --seed=1 --set checkpoint-every=2 --set=clip=None --out=out/run "
    "--device cpu",
    "tasks train --set length=3 steps=4 checkpoint_every=2 clip=none --seed 1 --out out/run released.own:Reverse",
    tolerance=TRAINED,
)
command(
    "train-overwrite",
    f"{TRAIN} --out out/run --overwrite",
    "tasks train --overwrite released.own:Reverse --out out/run",
    before=lambda inputs: inputs.run("classifier").save("out/run"),
    only="history",
    tolerance=TRAINED,
)
command(
    "evaluate",
    "tasks evaluate runs/decoder --json --split validation --examples 40 --seed 1 --task released.own:Reverse",
    "tasks evaluate --json runs/decoder --split=validation --examples=40 --seed=1 --device cpu",
    printed=json.loads,
)
command(
    "evaluate-exhaustive",
    "tasks evaluate runs/max-list --exhaustive --json --set values=uniform length=2",
    "tasks evaluate --set values=uniform --set length=2 --json --exhaustive runs/max-list",
    printed=lambda out: {key: len(value) if key == "slices" else value for key, value in json.loads(out).items()},
)
command("evaluate-text", "tasks evaluate runs/max-list", printed=lambda out: re.search(r"[\d.]+%", out)[0])
command(
    "evaluate-translation",
    "tasks evaluate runs/translation --json",
    before=lambda inputs: inputs.reseeded("translation", data="corpus"),
    printed=lambda out: json.loads(out) | {"errors": ANY},
)
command(
    "generate",
    "tasks generate runs/decoder '3 5 1 4' --task released.own:Reverse --device cpu",
    "tasks generate --beam 1 runs/decoder 3,5,1,4",
    printed=str,
)
command("generate-built-in", "tasks generate runs/max-list '[3, 19]'", printed=str)
command(
    "generate-file",
    "tasks generate runs/encoder-decoder --file lines.txt --beam 3",
    "tasks generate --file=lines.txt --beam=3 runs/encoder-decoder",
    printed=str,
)
SWEEP = "tasks sweep grid.toml --out out/sweep"
command("sweep", f"{SWEEP} --workers 0 --overwrite --device cpu", values=False, quick=0)
command(
    "sweep-elsewhere",
    f"{SWEEP} --workers=1",
    f"{SWEEP} --scheduler ADDRESS",
    only=r"history\.csv",
    tolerance=TRAINED,
    quick=0,
)
command(
    "study",
    "analyses.studies memorize --out out/study --quick --seed 1 --seeds 1 --set sentence=abcdefgh steps=4 --device cpu",
    "-m analyses.studies --quick --set 'sentence=abcdefgh' --set steps=4 --seeds=1 --seed=1 --out=out/study memorize",
    values=False,
    printed=lambda out: json.loads(Path("out/study/summary.json").read_bytes()) | {"sections": ANY, "files": ANY},
)
command(
    "study-sweep",
    "analyses.studies modular --out out/study --quick --seeds 1 --workers 0 --set op=add p=13 steps=2",
    values=False,
    quick=0,
)


def _refusal(line, inputs):
    status, _, err = execute(line)
    return {"status": status, "errors": [text[:6] for text in err.splitlines()], "wrote": Path("out").exists()}


_MISTAKES = [
    "analyses.ablate",
    "-m analyses.patch",
    "analyses.ablate runs/missing",
    *(
        f"analyses.ablate runs/decoder {flags}"
        for flags in (
            "--colour red",
            "--method median",
            "--metric luck",
            "--examples 0",
            "--examples many",
            "--examples",
            "--seed -1",
            "--screen 0",
            "--positions 1.5",
            "--components L9H9",
            "--data missing.csv",
            "--set length",
            "--set colour=red",
            "--executor quick",
            "--workers 0",
            "--workers 1 --scheduler ''",
            "runs/classifier --checkpoints",
        )
    ),
    "analyses.patch runs/decoder --site nowhere",
    "analyses.patch runs/decoder --direction sideways",
    "analyses.attention runs/decoder --tokens odd",
    "analyses.circuit runs/decoder --method mean",
    "analyses.circuit runs/decoder --faithfulness 2",
    "analyses.circuit runs/decoder --executor hooks",
    "analyses.studies memorize",
    "analyses.studies juggling --out out/study",
    "analyses.studies memorize --out out/study --seeds 0",
    "tasks",
    "tasks juggle",
    "tasks train max-list",
    "tasks train juggling --out out/run",
    "tasks train max-list --out out/run --set steps=many",
    "tasks evaluate runs/missing",
    "tasks evaluate runs/decoder --split all",
    "tasks generate runs/decoder",
    "tasks generate runs/decoder '1 2 3 4' --file lines.txt",
    "tasks generate runs/decoder 'x y'",
    "tasks sweep missing.toml --out out/sweep",
]
add("cli-mistake", {line: partial(_refusal, line) for line in _MISTAKES})


def _help(line, inputs):
    """The flags that it lists, and for the studies their names."""
    status, out, _ = execute(line)
    names = re.findall(r"(?<![\w-])--[a-z][a-z-]+", out)
    studies = [name for name in STUDIES.split() if name in re.sub(r"-\s+", "-", out)] * ("studies" in line)
    return {"status": status, "lists": dict.fromkeys([*names, *studies], 1)}


COMMANDS = [
    *(f"analyses.{name}" for name in (*ANALYSES, "studies")),
    *(f"tasks {name}" for name in ("train", "evaluate", "generate", "sweep")),
]
for _command in COMMANDS:
    add(f"help-{_command}", {flag: partial(_help, f"{_command} {flag}") for flag in ("--help", "-h")})
