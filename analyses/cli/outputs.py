"""The files that each command may write beside its report and summary, so that it can check before it starts."""

from argparse import Namespace

from analyses.circuit.compute import MIB_FILE
from analyses.cli.techniques import TECHNIQUES
from interp.report.scores import DIRECTIONS_FILE, stored_name

_STUDY_TABLES = {
    "addition": (
        "accuracy errors heads digits-and-carries attention-moved removable pruning roles circuit-edges faithfulness "
        "carry-probes carry-swaps claims"
    ),
    "max-list": "accuracy errors gaps circuits forced claims certified not-covered",
    "max-digits": "accuracy errors ablation routes patching claims",
    "is-sorted": "accuracy errors failures positions attention claims",
    "memorize": "loss generated errors characters",
    "modular": "baseline results cells histories errors",
    "grokking": "delay spectrum neurons ablations progress claims",
    "sort": "accuracy errors ablation routes attribution claims",
    "induction": "accuracy errors ablation routes cut composition formation first-steps claims",
    "attention-constructions": "exact-keys noisy-keys",
    "translation": "kinds runs beams ablation pruning pruning-bleu mean-pooling claims",
}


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


def study_files(study: str) -> list[str]:
    return [f"{name}.csv" for name in _STUDY_TABLES[study].split()] + ["circuit.json"] * (study == "addition")
