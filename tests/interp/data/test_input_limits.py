"""Input past a stated limit is refused by name within a memory cap, and a command imports only what it needs."""

import subprocess
import sys

import pytest

from benchmarks import commands


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    commands.write_inputs(folder)
    yield folder
    for path in filter(lambda path: path.is_file(), folder.iterdir()):  # a gigabyte, which pytest would keep
        path.unlink()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
@pytest.mark.parametrize("case", commands.REFUSALS)
def test_a_refusal_under_the_cap(case, inputs):
    command, message = commands.REFUSALS[case]
    ending = commands.run_capped(command, inputs)
    (line,) = ending.errors.splitlines()
    assert ending.status == 2 and line.startswith("error: ") and message in line


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", ["tasks train max-list --set steps=2 pool=256 --out run", "analyses.ablate RUN --examples 4 --out out"]
)
def test_a_run_needs_neither_transformer_lens_nor_torchs_compiler(command, addition_run, tmp_path):
    arguments = [sys.executable, "-X", "importtime", "-m", *command.replace("RUN", str(addition_run)).split()]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "torch" in imported and not imported & {"transformer_lens", "torch._dynamo"}
