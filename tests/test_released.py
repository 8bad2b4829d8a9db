"""Every name, argument, flag and stored file of release 0.1.0 still works, and gives the same numbers.

The cases are in `released/`, whose docstring says how the record is made: by running them on the release itself. New
optional parameters, summary keys, columns, figures, warnings and files are allowed, and prose is not compared. The
cases keep clear of results that have since been corrected on purpose.

Most second spellings of a command line, and most repeats of a call on hooks, are marked `slow`: `-m ""` runs them all.
"""

import re

import pytest
from released import CASES, commands
from released.inputs import Inputs
from released.record import ANY, EXACT, checksum, differences, read_record

RECORD = read_record()


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return Inputs(tmp_path_factory.mktemp("released"))


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        pytest.param(name, variant, id=f"{name} {variant}".strip(), marks=[pytest.mark.slow] * case.is_slow(variant))
        for name, case in CASES.items()
        for variant in case.variants
    ],
)
def test_as_released(inputs, name, variant):
    case = CASES[name]
    found = differences(RECORD[name], inputs.observe(case.variants[variant]), case.tolerance)
    assert not found, "\n".join(found)


def test_no_recorded_case_has_been_dropped():
    assert set(RECORD) == set(CASES)


@pytest.mark.parametrize("command", commands.COMMANDS)
def test_every_flag_is_used(command):
    """By its own command; or by any analysis, if all of them share it."""

    def listed(name):
        return {flag for flag in RECORD[f"help-{name}"]["lists"] if flag.startswith("--")} - {"--help"}

    def used(name):
        lines = [line for line in commands.LINES if line.removeprefix("-m ").startswith(name)]
        return set(re.findall(r"--[a-z-]+", " ".join(lines)))

    analyses = [f"analyses.{name}" for name in commands.ANALYSES]
    shared = set.intersection(*map(listed, analyses)) & set.union(*map(used, analyses))
    assert listed(command) and listed(command) <= used(command) | (shared if command in analyses else set())


def test_the_comparison_allows_additions_and_rounding_only():
    recorded = {"effect": [0.5, None], "examples": 20_000, "seconds": ANY}
    assert not differences(recorded, recorded | {"effect": [0.50001, None], "seconds": 3, "new": 1}, EXACT)
    for change in ({"effect": [0.501, None]}, {"effect": [0.5, 0]}, {"effect": [0.5]}, {"examples": 20_001}):
        assert differences(recorded, recorded | change, EXACT)
    assert differences(recorded, {"effect": [0.5, None], "examples": 20_000}, EXACT) == ["/seconds is missing"]
    assert differences(checksum([0.1, 0.2, 0.3]), checksum([0.2, 0.1, 0.3]), EXACT)
