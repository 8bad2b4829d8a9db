"""Which source word a translation model reads as it writes each word."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import cast

import numpy as np
import pandas as pd
import torch

from analyses.attention import attention_patterns
from interp.backends.choice import choose_backend
from interp.data.ids import padded
from interp.measure.generation import generate
from interp.measure.patterns import aligning_head
from interp.models.sites import components
from interp.report.maps import alignment_figure
from interp.report.section import Section
from interp.report.views import Table
from interp.report.words import listed, percent
from tasks.training.runs import Run
from tasks.translation import Translation, words

PRESENT = "Eine Frau putzt ein Fenster."
VERB_FINAL = "Ein Mann, der einen roten Hut trägt, sitzt auf einer Bank."
FINAL_VERB = "trägt"
_FROM_TEST = 2


@dataclass(frozen=True, eq=False)
class Alignment:
    source: list[str]
    output: list[str]
    weights: np.ndarray
    """`[output word, source word]`."""

    def read_for(self, place: int) -> str:
        return self.source[int(self.weights[place].argmax())]


def alignments(run: Run) -> Section:
    task = cast(Translation, run.task)
    german = (task.source.lower(), task.target.lower()) == ("de", "en")
    texts = [PRESENT, VERB_FINAL] if german else []
    pairs, _ = task.sentences("test", _FROM_TEST)
    texts += [source for source, _ in pairs]
    heads = [head for head in components(run.spec.config, "z") if head.site.stack == "cross"]
    sample = task.data("validation", 30)
    head = str(aligning_head(choose_backend(run.model, sample), sample, heads))
    found = [_align(run, task, text, head) for text in texts]
    finding = f"These greedy translations illustrate {head}, which was chosen on {len(sample)} validation sentences."
    if german:
        finding += f" {_progressive(found[0])} {_verb_final(found[1])}"
    table = pd.DataFrame({"source": texts, "translation": [" ".join(item.output[:-1]) for item in found]})
    drawn = [alignment_figure(text, x.weights, x.source, x.output) for text, x in zip(texts, found, strict=True)]
    caption = "The head is chosen by its attention to the source words on which each output depends."
    views = [*drawn, Table("Translations", table, caption)]
    return Section("Word alignment", finding, views, summary={"head": head})


def _align(run: Run, task: Translation, text: str, head: str) -> Alignment:
    batch = task.questions(padded([task.encode(text)]).numpy())
    batch = replace(batch, answers=generate(choose_backend(run.model, batch), batch, task.answer_limits(batch)))
    pattern: torch.Tensor = attention_patterns(run.model, batch, heads=head)[head][0]
    return Alignment(words(text), batch.labels(batch.answers[0]), pattern.numpy())


def _progressive(found: Alignment) -> str:
    pairs = enumerate(pairwise(found.output))
    place = next((index for index, (first, second) in pairs if first == "is" and second.endswith("ing")), None)
    if place is None:
        return f"“{PRESENT}” is not put as “is …-ing”."
    reads = listed(
        f"“{found.output[at]}” most on “{found.read_for(at)}” ({percent(found.weights[at].max())})"
        for at in (place, place + 1)
    )
    return f"German has one word for “{' '.join(found.output[place : place + 2])}”: the head draws for {reads}."


def _verb_final(found: Alignment) -> str:
    verb = found.source.index(FINAL_VERB)
    at_verb, at_object = (int(found.weights[:, place].argmax()) for place in (verb, verb - 1))
    order = "before" if at_verb < at_object else "no earlier than"
    return (
        f"“{FINAL_VERB}” ends its clause, and is read most for “{found.output[at_verb]}”, {order} its object "
        f"“{found.source[verb - 1]}” is read for “{found.output[at_object]}”."
    )
