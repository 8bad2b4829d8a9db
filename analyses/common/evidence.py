"""What a report shows of the model besides the effects. It is gathered with a result, since the model may change."""

from collections.abc import Sequence

import pandas as pd

from analyses.common.attention_panels import PAGE_WEIGHTS, leading_panels
from analyses.common.evaluator import Evaluator
from interp.data.batch import Batch
from interp.models.sites import components, is_expert, is_head, is_neuron
from interp.models.text import labels_of
from interp.models.tokens import unpadded
from interp.report.left_out import evidence
from interp.report.views import Panel
from interp.results.rows import by_size


@evidence("the attention patterns", ())
def head_panels(evaluator: Evaluator, table: pd.DataFrame) -> list[Panel]:
    """The attention of as many heads as fit, those with the largest effects first."""
    if all(is_neuron(name) or is_expert(name) for name in table.component):
        return []
    named = [name for name in dict.fromkeys(by_size(table).component) if is_head(name)]
    order = {name: place for place, name in enumerate(named)}
    ranked = sorted(components(evaluator.config, "z"), key=lambda head: order.get(str(head), len(order)))
    return leading_panels(evaluator.backend, evaluator.batch, ranked, PAGE_WEIGHTS // 6)


@evidence("the first example's tokens")
def token_table(evaluator: Evaluator) -> pd.DataFrame:
    """The first example as the model reads it."""
    batch = evaluator.batch[0]
    rows = []
    for name in ("source", "prompts", "corrupt", "answers", "wrong"):
        if (tokens := getattr(batch, name)) is not None and (ids := unpadded(tokens[0])):
            labels = answer_labels(evaluator, ids) if name in ("answers", "wrong") else batch.labels(tokens[0])
            rows.append((name.removesuffix("s"), labels, " ".join(map(str, ids))))
    return pd.DataFrame(rows, columns=["part", "tokens", "ids"])


def questions(batch: Batch) -> list[str]:
    """Each example's question as text, with any output that the decoder is given."""
    texts = [batch.codec.show(unpadded(row)) for row in batch.inputs]
    if batch.source is None:
        return texts
    given = [batch.codec.decode(unpadded(row)[1:]) for row in batch.prompts]
    return [f"{text} \u2192 {start}\u2026" if start else text for text, start in zip(texts, given, strict=True)]


def answer_labels(evaluator: Evaluator, tokens: Sequence[int]) -> list[str]:
    codec = evaluator.batch.codec
    classifies = evaluator.config.architecture == "classifier"
    return [codec.decode([token]) for token in tokens] if classifies else labels_of(codec, tokens)
