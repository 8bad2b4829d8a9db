"""The files that each command may write beside its report and summary, so that it can check before it starts."""

from argparse import Namespace

_TABLES = {
    "ablate": "classes",
    "patch": "",
    "attribute": "lens neurons",
    "attention": "head-scores",
    "weights": "composition",
    "circuit": "nodes exact faithfulness controls",
    "report": "classes attribution lens neurons patching path-patching attention head-scores",
}
_STUDY_TABLES = {
    "addition": (
        "accuracy errors heads digits-and-carries attention-moved removable pruning roles circuit-edges faithfulness"
    ),
    "max-list": "accuracy errors gaps circuits forced",
    "max-digits": "accuracy errors ablation routes patching",
    "is-sorted": "accuracy errors failures positions attention",
    "memorize": "loss generated errors characters",
    "modular": "baseline results cells histories errors",
    "grokking": "delay spectrum neurons ablations progress",
    "sort": "accuracy errors ablation routes attribution",
    "induction": "accuracy errors ablation routes cut composition formation first-steps",
    "attention-constructions": "exact-keys noisy-keys",
    "translation": "kinds runs beams ablation pruning pruning-bleu mean-pooling",
}
COMPARISON_FILES = ("comparison.csv", "overview.csv")


def analysis_files(technique: str, given: Namespace) -> list[str]:
    if technique == "circuit" and given.test:
        return ["scores.csv"]
    tables = ["scores", *_TABLES[technique].split()]
    if technique == "ablate":
        tables += ["members"] * bool(given.group) + ["pruning"] * given.prune
    return [f"{name}.csv" for name in tables] + ["circuit.json"] * (technique == "circuit")


def study_files(study: str) -> list[str]:
    return [f"{name}.csv" for name in _STUDY_TABLES[study].split()] + ["circuit.json"] * (study == "addition")
