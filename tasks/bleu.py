"""How good a model's translations are: BLEU on what it generates, and perplexity on the references."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from interp.backends.backend import Backend
from interp.data.batch import Batch
from interp.edits.edit import BoundEdit
from interp.measure.metrics import LOGPROB
from interp.measure.sweep import sweep
from interp.models.tokens import lengths

_HAN = re.compile("[\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af]")
_KANA_OR_HANGUL = re.compile("[\u3041-\u30fa\uac00-\ud7a3]")
_SHARE = 0.1
"""Of the characters. A quoted name or two does not make a corpus Chinese."""


def tokeniser_for(references: Iterable[str]) -> str:
    """The name of sacrebleu's tokeniser for this text. It goes by the script, as a file may name its language anyhow.

    sacrebleu's own for Japanese and Korean need MeCab, so these go by characters. So do scripts that write vowels as
    combining marks, such as Thai and Devanagari, since the model's output does not show where their words end.
    """
    text = unicodedata.normalize("NFC", "".join("".join(references).split()))
    combining = sum(unicodedata.category(character).startswith("M") for character in text)
    if combining + len(_KANA_OR_HANGUL.findall(text)) > _SHARE * len(text):
        return "char"
    return "zh" if len(_HAN.findall(text)) > _SHARE * len(text) else "13a"


def bleu(outputs: Iterable[str], references: Iterable[str]) -> float:
    """sacrebleu's, lower-cased. References must be raw, with no word made unknown."""
    wanted = list(references)
    return _metric(wanted).corpus_score(list(outputs), [wanted]).score


def sentence_bleus(outputs: Iterable[str], references: Sequence[str]) -> list[float]:
    metric = _metric(references, effective_order=True)
    return [metric.sentence_score(output, [wanted]).score for output, wanted in zip(outputs, references, strict=True)]


def bleu_parts(outputs: Iterable[str], references: Sequence[str]) -> Float[np.ndarray, " sentence"]:
    """Values whose mean is the corpus's BLEU and whose spread gives its error: the jackknife's pseudo-values.

    BLEU is no mean over sentences, so the sentences' own scores would be those of another quantity.
    """
    metric = _metric(references, effective_order=True)
    scores = [metric.sentence_score(output, [wanted]) for output, wanted in zip(outputs, references, strict=True)]
    counts = np.array([[*score.counts, *score.totals, score.sys_len, score.ref_len] for score in scores])
    order = metric.max_ngram_order

    def corpus_bleu(totals: np.ndarray) -> float:
        *ngrams, written, wanted = totals.tolist()
        return metric.compute_bleu(ngrams[:order], ngrams[order:], written, wanted, metric.smooth_method).score

    whole = counts.sum(0)
    without = np.array([corpus_bleu(whole - own) for own in counts])
    return corpus_bleu(whole) + (len(counts) - 1) * (without.mean() - without)


def _metric(references: Iterable[str], **options: Any) -> Any:
    from sacrebleu.metrics import BLEU  # which only translation needs

    return BLEU(lowercase=True, tokenize=tokeniser_for(references), **options)


def perplexity(backend: Backend, batch: Batch, edits: Sequence[BoundEdit] = ()) -> float:
    """For each token, the end token too, with no label smoothing."""
    measured = sweep(backend, batch, [edits] if edits else [], [LOGPROB])
    return math.exp(-float((measured.edited if edits else measured.clean).sum()) / int(lengths(batch.answers).sum()))
