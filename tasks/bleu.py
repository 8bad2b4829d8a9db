"""How good a model's translations are: BLEU on what it generates, and perplexity on the references."""

import math
from collections.abc import Iterable

from sacrebleu.metrics import BLEU

from interp.data import Batch, lengths
from interp.edits import Edit
from interp.executor import Executor
from interp.metrics import LOGPROB
from interp.sweep import sweep


def bleu(outputs: Iterable[str], references: Iterable[str]) -> float:
    """sacrebleu's, lower-cased, with its default tokeniser. References must be raw, with no word made unknown."""
    return BLEU(lowercase=True).corpus_score(list(outputs), [list(references)]).score


def sentence_bleu(output: str, reference: str) -> float:
    return BLEU(lowercase=True, effective_order=True).sentence_score(output, [reference]).score


def perplexity(executor: Executor, batch: Batch, edit: Edit | None = None) -> float:
    """For each token, the end token too, with no label smoothing."""
    measured = sweep(executor, batch, [edit] if edit else [], [LOGPROB])
    return math.exp(-float((measured.edited if edit else measured.clean).sum()) / int(lengths(batch.answers).sum()))
