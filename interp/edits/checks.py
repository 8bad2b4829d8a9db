"""Whether an edit would measure what the user means on these examples. Each check refuses, or gives warnings."""

import re
from dataclasses import replace

import numpy as np
import torch

from interp.data.batch import Batch
from interp.data.repeats import distinct_numbers
from interp.edits.edit import BoundEdit
from interp.edits.operations import Knockout
from interp.edits.positions import Indices, bounds, from_start, names_in, present, prompt_ends, slots
from interp.errors import InputError, option
from interp.models.config import Config
from interp.models.feed import GENERATED, ONWARD, Feed
from interp.models.sites import Component, features
from interp.models.tokens import lengths, stacked

FEW = 8
"""With fewer different examples, each is so large a part of the mean that its effect shrinks by over an eighth."""
_ANSWER = re.compile(r"answer(:first|:last|[+-]\d+)?", re.IGNORECASE)


class TooFewExamples(InputError):
    """For a mean."""


def check_operation(edit: BoundEdit, config: Config, examples: int | None) -> None:
    """That the operation fits the components, and the number of examples if that is known."""
    operation, name = edit.operation, type(edit.operation).__name__
    rows, width = operation.shape
    for part in edit.components:
        if isinstance(operation, Knockout) and part.site.kind != "pattern":
            layer = Component(part.site.at("pattern"), part.head)
            raise InputError(f"Knockout edits attention patterns, such as {layer}, and {part} is none")
        if width is not None and part.neuron is not None and width != 1:
            raise InputError(
                f"{part} has one feature, but {name} was given {width}; {Component(part.site)} is the whole layer's"
            )
        if width is not None and part.neuron is None and features(config, part.site) not in (None, width):
            raise InputError(f"{part} has {features(config, part.site)} features, but {name} was given {width}")
    rows = rows if operation.source_batch is None else len(operation.source_batch)
    if None not in (rows, examples) and rows != examples:
        raise InputError(f"{name} needs one row for each of the {examples} examples, but has {rows}")


def check_positions(feed: Feed, sides: set[bool], indices: Indices, what: str = "position") -> None:
    """That some example has each. Those that lack one are left out of the effect there."""
    if indices is None:
        return
    for index, found in zip(indices, present(feed, sides, indices).any(0), strict=True):
        if found:
            continue
        if isinstance(index, str):
            raise InputError(
                f"no example has a token at {what} {index} here; a name is a place in the model's input, and "
                f"{GENERATED} one in its output"
            )
        back = max(int(prompt_ends(feed, side).max()) for side in sides)
        ahead = max(feed.side(side).shape[1] for side in sides)
        raise InputError(f"no example has {what} {index}; choose from {-back} to {ahead - 1}")


def check_names(edit: BoundEdit, config: Config, batch: Batch) -> list[str]:
    """`answer` is a column like any other, so it names its text in the prompt, which not everyone expects."""
    if not config.generates and any((batch.described.span(name)[:, 1] == ONWARD).any() for name in edit.names):
        raise InputError(f"this model does not write its answer token by token, so it has no position {GENERATED}")
    # An answer of one token is never fed to the model, so as a key it can only mean the prompt's copy.
    names = edit.names if batch.answers.shape[1] > 1 else names_in(edit.positions)
    if not any(_ANSWER.fullmatch(name) for name in names):
        return []
    return [
        "The position `answer` is taken to be where the answer's text stands in the prompt. For the positions that "
        f"predict the answer, write {GENERATED}."
    ]


def check_knockout(edit: BoundEdit, config: Config, batch: Batch) -> list[str]:
    """A cut at the prompt's last token, however that is written, leaves the rest of a longer answer free."""
    on_output = any(not part.site.on_source for part in edit.components)
    if not isinstance(edit.operation, Knockout) or edit.positions is None or not on_output or not config.generates:
        return []
    free = torch.zeros(len(batch), dtype=torch.bool)
    for answers in (batch.answers, batch.wrong):
        if answers is not None:
            feed = replace(batch, answers=answers).feed(config)
            cut = (slots(feed, False, edit.positions) >= 0).gather(1, feed.scored)
            free |= cut[:, 0] & ~cut.all(1)
    if not free.any():
        return []
    return [
        f"In {batch.described.named(free)} the answer has several tokens. The cut is at the prompt's last token, and "
        "later ones are predicted from positions that can still attend. To cut them all, cut from the position "
        f"{GENERATED}."
    ]


def check_source(feed: Feed, source: Feed, sides: set[bool], indices: Indices) -> list[str]:
    """Counted from the start, a token of a longer or shorter prompt may be another word altogether."""
    uneven = torch.stack([prompt_ends(feed, side) != prompt_ends(source, side) for side in sides]).any(0)
    found = []
    if uneven.any() and any(from_start(indices)):
        found.append(
            f"In {int(uneven.sum())} of {len(uneven)} examples the source prompt has another length. A position "
            "counted from the start may be another word there, and its last token stands in for any that it lacks. "
            "Negative and named positions match their like."
        )
    for name in names_in(indices):
        own, theirs = (bounds(each, True, (name,)).diff().flatten() for each in (feed, source))
        if count := int((own != theirs).sum()):
            found.append(
                f"In {count} of {len(own)} examples, {name} has another number of tokens in the source prompt. They "
                f"are matched from its end, and its first stands in for any that it lacks. {name}:last is one token."
            )
    return found


def check_reference(
    config: Config, reference: Batch, analysed: Batch | None, sides: set[bool], indices: Indices
) -> list[str]:
    """The mean of one example is that example, so ablating it to its own mean would remove nothing."""
    feeds = [batch.feed(config) for batch in (reference, analysed) if batch is not None]
    inputs = distinct_numbers(reference.inputs)
    remedy = f"add examples, take the mean from others with {option('reference', 'EXAMPLES')}, or use "
    remedy += option("method", "zero")
    choices = [(np.ones(len(reference), dtype=bool), "")]
    if indices is not None:
        for side in sides:
            has, needed = present(feeds[0], [side], indices).numpy(), present(feeds[-1], [side], indices).any(0)
            choices += [
                (has[:, n], f" with position {index}") for n, index in enumerate(indices) if needed[n] or not analysed
            ]
    rows, where = min(choices, key=lambda choice: len(np.unique(inputs[choice[0]])))
    count = len(np.unique(inputs[rows]))
    if not count:
        raise InputError(f"the reference has no example{where}, so there is no mean to take there; give longer ones")
    if count == 1 and analysed is not None and _among(reference[torch.from_numpy(rows)][0], analysed):
        raise TooFewExamples(
            f"mean ablation needs several different examples, but among these {len(reference)} there is only one"
            f"{where}. Its mean is itself, so nothing would be removed; {remedy}"
        )
    if count < FEW:
        return [
            f"The mean is over only {count} different example{'s' * (count > 1)}{where}, so it keeps much of what is "
            f"particular to each; {remedy}."
        ]
    if config.pads_freely and indices is not None and len(places := from_start(indices)) == len(indices):
        starts = stacked(*(feed.tokens[:, : max(places) + 1] for feed in feeds))
        if analysed is not None and (starts == starts[0]).all():
            return [
                f"All the examples are the same up to position {max(places)}, so their mean there is their own "
                f"activation, and mean ablation removes nothing; {remedy}."
            ]
    return []


def _among(example: Batch, batch: Batch) -> bool:
    size = int(lengths(example.inputs)[0])
    alike = batch.inputs[lengths(batch.inputs) == size]
    return bool(len(alike)) and bool((alike[:, :size] == example.inputs[:, :size]).all(1).any())
