"""The files that each command may write beside its report and summary, so that it can check before it starts."""

from argparse import Namespace

from analyses.circuit.compute import MIB_FILE
from analyses.cli.techniques import TECHNIQUES
from interp.report.scores import DIRECTIONS_FILE, stored_name


def analysis_files(name: str, given: Namespace) -> list[str]:
    technique = TECHNIQUES[name]
    results, tables, others = ["scores", *technique.results.split()], technique.tables.split(), list[str]()
    if name == "ablate":
        results, tables = results + ["pruning"] * given.prune, tables + ["members"] * bool(given.groups)
    if name == "circuit":
        tables, others = ([], []) if given.test else (tables, ["circuit.json"])
        tables, others = [*tables, "areas"], others + [MIB_FILE] * given.mib
    others += [DIRECTIONS_FILE] * (name in ("probe", "steer"))
    tables += [by_table(result) for result in results if given.by]
    return [*(f"{table}.csv" for table in results + tables), *map(stored_name, results), *others]


def by_table(result: str) -> str:
    """The name of a result's table of groups."""
    return "by" if result == "scores" else f"{result}-by"
