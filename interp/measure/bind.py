"""From the edits that a user states to edits that a backend can run."""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cache
from typing import Any

from interp.backends.backend import Backend
from interp.data.batch import Batch
from interp.data.binding import for_model
from interp.data.repeats import batch_hash
from interp.edits import checks
from interp.edits.edit import BoundEdit, Edit
from interp.edits.lineup import opening_length
from interp.edits.operations import Mean, Operation
from interp.edits.positions import Indices, names_in, present, prompt_ends
from interp.errors import InputError
from interp.measure.means import measure_means
from interp.models.feed import Feed
from interp.models.sites import Site, parse


def bind(
    backend: Backend, batch: Batch | None, edits: Sequence[Edit], extended: Batch | None = None
) -> list[BoundEdit]:
    """Everything is checked first, and then the means are measured, in one pass for each reference.

    `batch` is None if the examples are not known yet. If they are to be continued, `extended` is what
    `extended_for_text` makes of them, and has the positions that the edits may name.
    """
    config = backend.config
    run = batch if extended is None else extended
    known = {} if batch is None else {batch_hash(batch): batch}
    by_name = any(names_in(edit.positions) for edit in edits)
    feed_of = cache(lambda examples: examples.feed(config))

    @cache
    def prepared(examples: Batch) -> Batch:
        """Equal batches become one, so that they are run once; but equal tokens may have other named positions."""
        examples = for_model(examples, backend.model)
        return examples if by_name else known.setdefault(batch_hash(examples), examples)

    @cache
    def with_batches_prepared(operation: Any) -> Operation:
        held = {part.name: getattr(operation, part.name) for part in fields(operation)}
        batches = {name: prepared(value) for name, value in held.items() if isinstance(value, Batch)}
        return replace(operation, **batches) if batches else operation

    @cache
    def warnings(reference: Batch | None, source: Batch | None, sides: tuple[bool, ...], indices: Indices) -> list[str]:
        found = []
        if run is not None:
            checks.check_positions(feed_of(run), {*sides}, indices)
        if reference is not None:
            found += checks.check_reference(config, reference, run, {*sides}, indices)
        if source is not None and batch is not None:
            found += checks.check_source(feed_of(batch), feed_of(source), {*sides}, indices)
        return found

    @cache
    def openings(source: Batch | None) -> dict[bool, int] | None:
        if source is None or (batch is not None and _same_lengths(feed_of(batch), feed_of(source))):
            return None
        return {side: opening_length(feed_of(source), side) for side in (False, True)}

    bound = []
    references: list[Batch | None] = []
    for edit in edits:
        operation = with_batches_prepared(edit.operation) if _holds_batch(edit.operation) else edit.operation
        made = BoundEdit(parse(edit.components, config), operation, edit.positions)
        checks.check_operation(made, config, None if batch is None else len(batch))
        references.append(_reference(operation, batch))
        sides = tuple(sorted({part.site.on_source for part in made.components}))
        found = warnings(references[-1], operation.source_batch, sides, edit.positions)
        if run is not None:
            _check_reach(made, feed_of(run))
            found = [*found, *checks.check_names(made, config, run), *checks.check_knockout(made, config, run)]
        spares = operation.spares_bos and edit.positions is None and _begins_with_bos(backend, batch)
        source_openings = openings(operation.source_batch)
        bound.append(replace(made, warnings=tuple(found), spares_bos=spares, source_openings=source_openings))
    return _with_means(backend, batch, bound, references)


def _with_means(
    backend: Backend, batch: Batch | None, bound: list[BoundEdit], references: list[Batch | None]
) -> list[BoundEdit]:
    """Each reference is run once, for all the edits that take their means from it."""
    wanted: dict[Batch, dict[Indices, set[Site]]] = {}
    for made, reference in zip(bound, references, strict=True):
        if reference is not None:
            sites = wanted.setdefault(reference, {}).setdefault(made.positions, set())
            sites.update(part.site for part in made.components)
    means = {reference: measure_means(backend, reference, sites, batch) for reference, sites in wanted.items()}
    return [
        made if reference is None else replace(made, means=means[reference][made.positions])
        for made, reference in zip(bound, references, strict=True)
    ]


def _begins_with_bos(backend: Backend, batch: Batch | None) -> bool:
    """Of examples that are not known yet, whether the model's prompts do."""
    return backend.model.codec.special("bos") is not None if batch is None else batch.begins_with_bos


def _same_lengths(feed: Feed, other: Feed) -> bool:
    return all(prompt_ends(feed, side).equal(prompt_ends(other, side)) for side in (False, True))


def _holds_batch(operation: Operation) -> bool:
    return operation.source_batch is not None or isinstance(operation, Mean)


def _reference(operation: Operation, batch: Batch | None) -> Batch | None:
    if not isinstance(operation, Mean):
        return None
    if operation.reference is None and batch is None:
        raise InputError("here Mean needs examples to average over, as in Mean(data)")
    return batch if operation.reference is None else operation.reference


def _check_reach(edit: BoundEdit, feed: Feed) -> None:
    """An edit that could do nothing to one of its components is an error."""
    sides = {part.site.on_source: part for part in edit.components}
    for side, part in sides.items():
        if len(sides) > 1 and edit.positions and not present(feed, [side], edit.positions).any():
            raise InputError(f"{part} has no token at any of the positions {', '.join(map(str, edit.positions))}")
    if keys := edit.operation.key_positions:
        checks.check_positions(feed, {p.site.keys_on_source for p in edit.components}, keys, "key position")
