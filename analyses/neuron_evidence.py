"""What a neuron responds to, and which tokens it writes towards."""

from collections.abc import Sequence

import pandas as pd
import torch

from analyses.evaluator import Evaluator
from analyses.evidence import answer_labels
from interp.edits.positions import Indices, slots
from interp.errors import InputError
from interp.measure.decomposition import Readout
from interp.measure.recording import finite_activations, outcomes
from interp.models.sites import Component, is_neuron, parse
from interp.models.tokens import unpadded
from interp.report.presenter import by_size

SHOWN = 100
_EXAMPLES, _TOKENS, _CONTEXT = 5, 10, 12


def neuron_tables(evaluator: Evaluator, table: pd.DataFrame, positions: Indices) -> dict[str, pd.DataFrame]:
    """`top-examples` and `promoted`, for the neurons with the largest effects, if the table has any."""
    if not (names := [name for name in dict.fromkeys(by_size(table).component) if is_neuron(name)]):
        return {}
    neurons = parse(names[:SHOWN], evaluator.config)
    tables = {"top-examples": _top_examples(evaluator, neurons, positions), "promoted": _promoted(evaluator, neurons)}
    return {name: frame for name, frame in tables.items() if len(frame)}


def _top_examples(evaluator: Evaluator, neurons: Sequence[Component], positions: Indices) -> pd.DataFrame:
    """Among the edited tokens, but for a BOS, those where the activation is furthest from zero; one to an example."""
    batch, config, codec = evaluator.batch, evaluator.config, evaluator.batch.codec
    peaks, places = torch.zeros(len(neurons), len(batch)), torch.zeros(len(neurons), len(batch), dtype=torch.long)
    at_site = {
        part.site: [(n, each.neuron) for n, each in enumerate(neurons) if each.site == part.site] for part in neurons
    }
    for rows, feed, outcome in outcomes(evaluator.backend, batch, at_site):
        for site, own in at_site.items():
            numbers, indices = torch.tensor(own).T
            counted = slots(feed, site.on_source, positions) >= 0
            if (bos := codec.special("bos")) is not None:
                counted[:, 0] &= feed.side(site.on_source)[:, 0] != bos
            values = outcome.activations[site][:, :, indices.to(counted.device)].masked_fill(~counted[:, :, None], 0)
            values = finite_activations(values.float().cpu())
            at = values.abs().argmax(1)
            peaks[numbers[:, None], rows], places[numbers[:, None], rows] = values.gather(1, at[:, None])[:, 0].T, at.T

    whole, row_numbers, found = batch.feed(config), batch.described.row_numbers.tolist(), []
    for part, values, at in zip(neurons, peaks, places, strict=True):
        seen, sees_all = set[tuple[int, ...]](), not config.pads_freely
        for row in values.abs().argsort(descending=True, stable=True).tolist():
            if len(seen) == _EXAMPLES or not values[row]:
                break
            tokens, place = unpadded(whole.side(part.site.on_source)[row]), int(at[row])
            # In a decoder, examples that begin alike have one activation there.
            key = (*unpadded(batch.inputs[row]), *tokens) if sees_all else tuple(tokens[: place + 1])
            if key not in seen:
                seen.add(key)
                read = tokens[max(0, place - _CONTEXT) : place + 1 + _CONTEXT * sees_all]
                text = "\u2026" * (place > _CONTEXT) + codec.show(read)
                found.append((str(part), float(values[row]), codec.label(tokens[place]), text, row_numbers[row], place))
    return pd.DataFrame(found, columns=["component", "activation", "token", "text", "row", "position"])


def _promoted(evaluator: Evaluator, neurons: Sequence[Component]) -> pd.DataFrame:
    """The tokens whose logits a neuron raises most, and then those that it lowers most."""
    try:
        readout = Readout.of(evaluator.backend.model)
    except InputError:  # its logits are no plain sum of what its layers write; the view says so
        return pd.DataFrame()
    found = []
    if writers := [part for part in neurons if part.site in readout.neuron_sites]:
        logits = readout.neuron_logits(writers).cpu()
        count = min(_TOKENS, logits.shape[1] // 2)
        ends = torch.cat([logits.topk(count).indices, logits.topk(count, largest=False).indices], 1)
        for part, tokens, values in zip(writers, ends.tolist(), logits.gather(1, ends).tolist(), strict=True):
            found += [(str(part), *pair) for pair in zip(answer_labels(evaluator, tokens), values, strict=True)]
    return pd.DataFrame(found, columns=["component", "token", "logit"])
