"""The files that each study may write beside its report and summary, so that it can check before it starts."""

_STUDY_TABLES = {
    "addition": (
        "accuracy errors heads digits-and-carries attention-moved removable pruning roles circuit-edges faithfulness "
        "circuit-heads carry-probes carry-swaps claims"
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


def study_files(study: str) -> list[str]:
    return [f"{name}.csv" for name in _STUDY_TABLES[study].split()] + ["circuit.json"] * (study == "addition")
