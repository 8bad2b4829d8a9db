"""How good a model's translations are: BLEU on what it generates, and perplexity on the references."""

import math
from collections.abc import Sequence

from sacrebleu.metrics import BLEU

from interp.data import Batch, lengths
from interp.executor import Executor
from interp.metrics import LOGPROB
from interp.sweep import sweep


def bleu(outputs: Sequence[str], references: Sequence[str]) -> float:
    """sacrebleu's, lower-cased, with its default tokeniser. References must be raw, with no word made unknown."""
    return BLEU(lowercase=True).corpus_score(list(outputs), [list(references)]).score


def sentence_bleu(output: str, reference: str) -> float:
    return BLEU(lowercase=True, effective_order=True).sentence_score(output, [reference]).score


def perplexity(executor: Executor, batch: Batch) -> float:
    """For each token, the end token too, with no label smoothing."""
    return math.exp(-float(sweep(executor, batch, [], [LOGPROB]).clean.sum()) / int(lengths(batch.answers).sum()))
