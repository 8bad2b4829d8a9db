"""Flags that were given but, beside the others, do nothing. None is passed over in silence."""

from argparse import Namespace
from collections.abc import Iterator

from analyses.cli.opened import SPLITS
from analyses.cli.parser import parser_for
from interp.data.datasets import DATASETS

_SPELT = {"bos": "--no-bos", "unequal": "--drop-unequal"}


def unused_flags(technique: str, given: Namespace, *, of_task: bool) -> list[str]:
    """A warning for each flag that has no effect on a model; `of_task` if it was trained on a task."""
    parser, found = parser_for(technique), dict[str, str]()
    for names, reason in _unused(technique, given, of_task):
        for name in names.split():
            if getattr(given, name) != parser.get_default(name):
                flag = _SPELT.get(name, f"--{name.replace('_', '-')}")
                found.setdefault(name, f"{flag} has no effect {reason}.")
    return list(found.values())


def _unused(technique: str, given: Namespace, of_task: bool) -> Iterator[tuple[str, str]]:
    if len(given.models) == 1 and not given.checkpoints and len(given.revision or ()) < 2:
        yield "workers scheduler", "on one model without --checkpoints"
    if of_task:
        yield "bos literal", "on a task's model, which has no tokenizer"
        yield "dtype", "on a task's model, which is always in float32"
    else:
        yield "task", "on a pretrained model"
    if {given.data, getattr(given, "reference", None)} <= {None, *DATASETS, *SPLITS}:
        yield "literal columns unequal chat", "without a prompt file"
    if technique == "ablate" and not given.prune:
        yield "keep_together", "without --prune"
    if technique == "attention":
        yield ("examples metric by only_correct", "with --text") if given.text else ("max_tokens", "without --text")
    if technique == "weights":
        yield "metric executor by", "on an analysis of weights"
        if not given.data:
            yield "examples bos only_correct", "on an analysis of weights without --data"
    if technique == "circuit" and given.test:
        yield "method faithfulness steps exact", "with --test, which searches for no circuit"
    if technique == "circuit" and given.method == "eap":
        yield "steps", "with --method eap"
