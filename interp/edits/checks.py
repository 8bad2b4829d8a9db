"""Whether an edit would measure what the user means on these examples. Each check refuses, or gives warnings."""

import re
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.data.batch import Batch
from interp.data.repeats import distinct_numbers
from interp.edits.edit import BoundEdit
from interp.edits.operations import Knockout
from interp.edits.positions import Indices, bounds, from_end, from_start, names_in, present, prompt_ends, slots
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
    operation = edit.operation
    name = type(operation).__name__
    rows, width = operation.shape
    for part in edit.components:
        if isinstance(operation, Knockout) and part.site.kind != "pattern":
            pattern = Component(part.site.at("pattern"), part.head)
            raise InputError(f"Knockout edits attention patterns, such as {pattern}, and {part} is none")
        if width is not None:
            _check_width(name, width, part, config)
    if operation.source_batch is not None:
        rows = len(operation.source_batch)
    if rows is not None and examples is not None and rows != examples:
        raise InputError(f"{name} needs one row for each of the {examples} examples, but has {rows}")


def _check_width(operation: str, width: int, part: Component, config: Config) -> None:
    if part.neuron is not None:
        if width != 1:
            layer = Component(part.site)
            raise InputError(f"{part} has one feature, but {operation} was given {width}; {layer} is the whole layer's")
        return
    own = features(config, part.site)
    if own is not None and own != width:
        raise InputError(f"{part} has {own} features, but {operation} was given {width}")


def check_positions(feed: Feed, sides: set[bool], indices: Indices, what: str = "position") -> None:
    """That some example has each. Those that lack one are left out of the effect there."""
    if indices is None:
        return
    for index, found in zip(indices, present(feed, sides, indices).any(0), strict=True):
        if found:
            continue
        if index == "assistant":
            raise InputError(
                "the model reads no token of the assistant's in these examples, as an answer's last token is only "
                f"predicted; for the positions that predict the answer, write {GENERATED}"
            )
        if index == "system":
            raise InputError(f"no example has a system prompt; give one with {option('system', 'TEXT')}")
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
    if not config.generates and any((batch.described.ranges(name)[..., 1] == ONWARD).any() for name in edit.names):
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
    if not isinstance(edit.operation, Knockout) or edit.positions is None or not config.generates:
        return []
    if all(part.site.on_source for part in edit.components):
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
    warnings = []
    if uneven.any() and any(from_start(indices)):
        warnings.append(
            f"In {int(uneven.sum())} of {len(uneven)} examples the source prompt has another length. A position "
            "counted from the start may be another word there, and its last token stands in for any that it lacks. "
            "Negative and named positions match their like."
        )
    for name in names_in(indices):
        differs = _span_lengths(feed, name) != _span_lengths(source, name)
        if differs.any():
            warnings.append(
                f"In {int(differs.sum())} of {len(differs)} examples, {name} has another number of tokens in the "
                "source prompt. They are matched from its end, and its first stands in for any that it lacks. "
                f"{name}:last is one token."
            )
    return warnings


def check_unequal_pairs(batch: Batch, indices: Indices) -> None:
    """Between prompts of two lengths, only a position that is named or counted from the end has its like in both."""
    unequal = batch.unequal_pairs
    if not unequal.any():
        return
    if indices is None or from_start(indices):
        raise InputError(
            f"in {batch.described.named(unequal)}, the clean and corrupt prompts differ in length, so they match only "
            f"at positions that are named or counted from the end, as in {option('positions', 'last')}"
        )
    farthest = min(from_end(indices), default=0)
    shorter = lengths(batch.inputs).minimum(lengths(batch.corrupted().inputs))
    if (lacking := unequal & (shorter < -farthest)).any():
        raise InputError(f"in {batch.described.named(lacking)}, one prompt of the pair has no position {farthest}")


def _span_lengths(feed: Feed, name: str) -> Int[Tensor, " row"]:
    return bounds(feed, True, (name,)).diff().sum((1, 2, 3))


@dataclass(frozen=True, eq=False)
class _Averaged:
    """The rows of the reference that one mean is taken over."""

    rows: Bool[np.ndarray, " row"]
    different: int
    """How many different prompts they have."""
    where: str = ""
    """For messages, as in " with position 3"."""


def check_reference(
    config: Config, reference: Batch, analysed: Batch | None, sides: set[bool], indices: Indices
) -> list[str]:
    """The mean of one example is that example, so ablating it to its own mean would remove nothing."""
    feeds = [batch.feed(config) for batch in (reference, analysed) if batch is not None]
    smallest = _smallest_mean(reference, feeds, sides, indices)
    where = smallest.where
    remedy = (
        f"add examples, take the mean from others with {option('reference', 'EXAMPLES')}, or use "
        f"{option('method', 'zero')}"
    )
    if smallest.different == 0:
        raise InputError(f"the reference has no example{where}, so there is no mean to take there; give longer ones")
    if smallest.different == 1 and analysed is not None:
        only_example = reference[torch.from_numpy(smallest.rows)][0]
        if _among(only_example, analysed):
            raise TooFewExamples(
                f"mean ablation needs several different examples, but among these {len(reference)} there is only one"
                f"{where}. Its mean is itself, so nothing would be removed; {remedy}"
            )
    if smallest.different < FEW:
        examples = "example" if smallest.different == 1 else "examples"
        return [
            f"The mean is over only {smallest.different} different {examples}{where}, so it keeps much of what is "
            f"particular to each; {remedy}."
        ]
    if analysed is not None and config.pads_freely and _in_shared_opening(feeds, indices):
        return [
            f"All the examples are the same up to position {max(from_start(indices))}, so their mean there is their "
            f"own activation, and mean ablation removes nothing; {remedy}."
        ]
    return []


def _smallest_mean(reference: Batch, feeds: list[Feed], sides: set[bool], indices: Indices) -> _Averaged:
    """Of the means that are needed, the one with the fewest different prompts.

    `feeds` has the reference's, and then that of the examples to be edited, if they are known.
    """
    prompts = distinct_numbers(reference.inputs)
    means = [_Averaged(np.ones(len(reference), dtype=bool), len(np.unique(prompts)))]
    if indices is None:
        return means[0]
    for side in sides:
        in_reference = present(feeds[0], [side], indices).numpy()
        in_analysed = present(feeds[-1], [side], indices).any(0)
        for slot, index in enumerate(indices):
            if len(feeds) == 1 or in_analysed[slot]:
                rows = in_reference[:, slot]
                means.append(_Averaged(rows, len(np.unique(prompts[rows])), f" with position {index}"))
    return min(means, key=lambda mean: mean.different)


def _in_shared_opening(feeds: list[Feed], indices: Indices) -> bool:
    """Whether all the rows have the same tokens up to the last of the positions."""
    places = from_start(indices)
    if indices is None or len(places) != len(indices):
        return False
    starts = stacked(*(feed.tokens[:, : max(places) + 1] for feed in feeds))
    return bool((starts == starts[0]).all())


def _among(example: Batch, batch: Batch) -> bool:
    size = int(lengths(example.inputs)[0])
    alike = batch.inputs[lengths(batch.inputs) == size]
    return bool(len(alike)) and bool((alike[:, :size] == example.inputs[:, :size]).all(1).any())
