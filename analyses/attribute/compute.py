"""Direct logit attribution, the logit lens, and direct beside total effects."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, get_args

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from analyses.attribute.view import AttributionView
from analyses.common import options
from analyses.common.ablation import Ablation
from analyses.common.evaluator import Evaluator
from analyses.common.evidence import head_panels, token_table
from analyses.common.token_effects import token_effects
from interp.backends.backend import Backend
from interp.backends.chunking import in_chunks
from interp.backends.engine.nonlinearities import soft_capped
from interp.backends.replayable import RunOutput
from interp.data.batch import Batch, first_difference
from interp.data.repeats import copies
from interp.edits.checks import TooFewExamples
from interp.edits.edited_pass import Pass
from interp.edits.writes import Activations, apply_writes
from interp.errors import InputError, option, require_choice, shown
from interp.flags import Flag
from interp.measure.decomposition import Readout
from interp.measure.metrics import MetricSpec
from interp.measure.recording import source_run, source_sites
from interp.models.feed import Feed
from interp.models.model import AnyModel
from interp.models.tokens import PAD, lengths
from interp.report.scores import Scores
from interp.results import intervals
from interp.results.rows import by_size


@options.exact_and_documented
def attribute(
    model: AnyModel,
    data: Batch,
    *,
    total: bool | Scores = True,
    method: Annotated[options.AblationMethod, "The ablation that measures total effects.", Flag()] = "mean",
    by_token: options.ByToken = False,
    seed: options.Seed = 0,
    executor: options.Executor = "auto",
) -> Scores:
    """Direct logit attribution: what the embeddings, each head, each MLP and the biases write to the answer.

    With no wrong answer, the quantity explained is the answer's logit less the mean logit, summed over its tokens.
    With one, it is the logit difference at the first token where the two differ. The summary's `explained` says which.

    Args:
        total: Also ablate each component, for its total effect. Pass an ablation of the same examples to reuse it.

    Returns:
        `Scores` whose effects add up to the logit difference. `tables` holds `neurons` and the logit `lens`.
    """
    metric: MetricSpec = centred_logit if getattr(data, "wrong", None) is None else "logit_diff"
    evaluator = Evaluator.of(model, data, metric, executor, seed)
    require_choice("method", method, get_args(options.AblationMethod))
    if not isinstance(total, bool | np.bool_ | Scores):
        raise InputError(f"total must be True, False or the result of an ablation, not {shown(total)}")
    data = evaluator.batch.with_first_answers("attribution")
    data.check_answered("attribution")
    evaluator = replace(evaluator, batch=_at_first_difference(data))
    readout = Readout.of(evaluator.backend.model)
    writers = readout.writers
    ablation = None
    about_totals = []
    try:
        ablation = Ablation.prepare(evaluator, writers, method) if total else None
    except TooFewExamples:
        about_totals.append(
            "Total effects are left out: mean ablation needs several different examples, and there is only one. "
            f"Add examples, or use {option('method', 'zero')}."
        )
    parts = _decompose(evaluator, readout, ablation, by_token)
    effects = evaluator.effects(["embed", *map(str, writers), "bias"], parts.shares)
    table = effects.means()
    if ablation:
        # An ablation of longer answers has another metric than the one explained here.
        known = total if _longest_answer(data) == 1 else True
        totals = _total_effects(evaluator, ablation, readout, known, parts.whole)
        about_totals += ablation.edit.warnings
        table["direct_lost"] = np.r_[np.nan, parts.lost.mean(1), np.nan]
        table["total"] = np.r_[np.nan, totals, np.nan]
    summary = _summary(evaluator, readout, ablation, parts.whole, data)
    tables = {"lens": _lens_table(evaluator, parts)}
    if len(parts.neurons):
        tables["neurons"] = parts.neurons
    if parts.tokens is not None:
        shared = lengths(evaluator.batch.prompts) - lengths(data.prompts)  # by the right and the wrong answer
        tables |= token_effects(evaluator, effects, parts.tokens, shared)
    view = AttributionView(
        label=f"direct effect on {summary['metric']}",
        tokens=token_table(evaluator),
        panels=head_panels(evaluator, table),
    )
    warnings = [*evaluator.warnings(parts.whole), *about_totals]
    ranked = list(by_size(table[1:-1]).component)
    return Scores("Attribution", table, effects, view, summary, warnings, tables, ranked)


def _summary(
    evaluator: Evaluator, readout: Readout, ablation: Ablation | None, whole: Tensor, data: Batch
) -> dict[str, Any]:
    summary = evaluator.summary(whole, method=ablation.method if ablation else None, logit_soft_cap=readout.cap)
    summary["explained"] = _explained(data)
    if ablation and ablation.edit.means:
        summary["mean"] = ablation.edit.means.kind
    if readout.cap:
        summary["metric"] += " before soft-capping"
    return summary


def centred_logit(logits: Tensor, batch: Batch) -> Tensor:
    """The answer's logit less the mean logit, summed over its tokens."""
    answers = batch.answers.to(logits.device)
    centred = logits.gather(2, answers.clamp(min=0)[:, :, None])[:, :, 0] - logits.mean(2)
    return centred.masked_fill(answers == PAD, 0).sum(1)


def _longest_answer(data: Batch) -> int:
    return max(answers.shape[1] for answers in (data.answers, data.wrong) if answers is not None)


def _explained(data: Batch) -> str | None:
    """In words, what part of the answers is explained. None if they are one token each, and so need no words."""
    if data.scale:
        return "the least of the right answers"
    if _longest_answer(data) == 1:
        return None
    if data.wrong is None:
        return "the whole answer, summed over its tokens"
    return "the first token at which the right and wrong answers differ"


def _at_first_difference(data: Batch) -> Batch:
    """After that token the two answers are scored in separate runs, and their difference is no sum of parts."""
    if data.wrong is None or _longest_answer(data) == 1:
        return data
    batch, decided = first_difference(data)
    if not decided.all():
        row = int((~decided).nonzero()[0]) + 1
        raise InputError(f"row {row}: one answer is the start of the other, so no token tells them apart")
    return batch


@dataclass(frozen=True, eq=False)
class _Parts:
    whole: Tensor
    shares: Tensor
    """`[component, example]`, like `lost`, `lens` and `ranks`."""
    lost: Tensor
    lens: Tensor
    ranks: Tensor
    """Of an answer's worst token, so 1 only if the whole answer is right."""
    neurons: pd.DataFrame
    tokens: Tensor | None
    """`[index, component, example]`: the shares at each token of the answer, if they were asked for."""


def _decompose(evaluator: Evaluator, readout: Readout, ablation: Ablation | None, by_token: bool) -> _Parts:
    batch = evaluator.batch
    writers = readout.writers
    stream = readout.stream
    sizes = {"shares": len(writers) + 2, "lost": len(writers), "lens": len(stream), "ranks": len(stream)}
    found = {name: torch.zeros(size, len(batch), dtype=torch.float64) for name, size in sizes.items()}
    tokens = found["shares"].repeat(batch.answers.shape[1], 1, 1) if by_token else None
    moments: dict[int, Tensor] = {}
    counts = torch.from_numpy(copies(evaluator.numbers)).double()

    def work(backend: Backend, rows: Tensor) -> dict[int, Tensor]:
        chunk = batch[rows]
        feed = backend.feed(chunk)
        outcome = backend.run(feed, record={*stream, *readout.neuron_sites, *(part.site for part in writers)}).outcome
        replaced = _ablated(backend, ablation, rows, feed, outcome.activations) if ablation else None
        sums: dict[str | int, Tensor] = {}
        for index in range(chunk.answers.shape[1]):
            present = chunk.answers[:, index] != PAD
            for name, values in _of_token(evaluator, readout, chunk, index, feed, outcome, replaced).items():
                values = values.double().cpu() * present
                if tokens is not None and name == "shares":
                    tokens[index, :, rows] = values
                so_far = sums.get(name, torch.zeros_like(values))
                sums[name] = so_far.maximum(values) if name == "ranks" else so_far + values
        for name in found.keys() & sums.keys():
            found[name][:, rows] = sums[name]
        weights = counts[rows]
        neurons = {site.layer: sums[site.layer] for site in readout.neuron_sites}
        return {layer: torch.stack([x.sum(1), x.square() @ weights, x @ weights]) for layer, x in neurons.items()}

    for _, more in in_chunks(evaluator.backend, evaluator.backend.chunks(batch), work):
        moments = {layer: moments.get(layer, 0) + values for layer, values in more.items()}
    return _Parts(found["lens"][-1], neurons=_neuron_table(moments, evaluator), tokens=tokens, **found)


def _ablated(backend: Backend, ablation: Ablation, rows: Tensor, feed: Feed, seen: Activations) -> Activations:
    """What the ablation puts in place of each component's output."""
    read = source_sites([ablation.edit])
    sources = {source: source_run(backend, source[rows], sites) for source, sites in read.items()}
    writes = Pass(backend.config, feed, sources).writes([ablation.edit])
    return {write.site: apply_writes([write], write.site, seen[write.site]) for write in writes}


def _of_token(
    evaluator: Evaluator,
    readout: Readout,
    chunk: Batch,
    index: int,
    feed: Feed,
    outcome: RunOutput,
    replaced: Activations | None,
) -> dict[str | int, Float[Tensor, "part row"]]:
    """For one token of the answers: the fields of `_Parts` by name, and each layer's neurons by its number."""
    if chunk.answers.shape[1] > 1:
        feed = replace(feed, scored=feed.scored[:, index, None])
        chunk = replace(chunk, answers=chunk.answers[:, index, None].clamp(min=0))
    seen = outcome.activations
    device = feed.tokens.device
    answer = chunk.answers.to(device)
    wrong = None if chunk.wrong is None else chunk.wrong[:, 0].to(device)
    direction = readout.direction(seen, feed, answer[:, 0], wrong)
    direct = direction.of_writers(seen)
    embed = direction.of_stream(readout.stream[0], seen[readout.stream[0]])
    shares = torch.cat([embed[None], direct, direction.of_biases()[None]])

    lens = []
    ranks = []
    for site in readout.stream:
        logits = readout.logits(seen[site], feed)
        lens.append(evaluator.metric.function(logits[:, None], chunk, logits))
        ranks.append((logits > logits.gather(1, answer)).sum(1) + 1)
    _check(shares, lens[-1], soft_capped(logits, readout.cap), outcome.logits[:, index])

    found: dict[str | int, Tensor] = {"shares": shares, "lens": torch.stack(lens), "ranks": torch.stack(ranks)}
    if replaced is not None:
        found["lost"] = direct - direction.of_writers(replaced)
    for site in readout.neuron_sites:
        found[site.layer] = direction.of_neurons(site, seen[site]).T
    return found


def _check(shares: Tensor, whole: Tensor, rebuilt: Tensor, actual: Tensor) -> None:
    """A model that is not a plain sum of its parts would give numbers that look right and are not."""
    tolerance = 1e-3 + 2e-5 * float(actual.abs().max())
    gap = max(float((shares.sum(0) - whole).abs().max()), float((rebuilt - actual).abs().max()))
    if not gap <= tolerance:
        raise InputError(
            f"attribution does not apply to this model: its parts miss the logits by {gap:.2g}. It normalises or "
            "scales what its layers write, runs in half precision, or has hooks that change the stream; use ablation "
            "or patching"
        )


def _total_effects(
    evaluator: Evaluator, ablation: Ablation, readout: Readout, known: bool | Scores, whole: Tensor
) -> np.ndarray:
    names = [str(part) for part in readout.writers]
    if isinstance(known, Scores):
        effects = known.to_frame().set_index("component").effect
        expected = {
            "metric": evaluator.metric.name,
            "examples": len(evaluator.batch),
            "method": ablation.method,
            "positions": None,
            "reference_examples": None,
            "screen": None,
        }
        if (
            known.title != "Ablation"
            or "position" in known.to_frame()
            or any(known.summary[key] != value for key, value in expected.items())
            or set(names) - set(effects.index)
        ):
            raise InputError(f"`total` must be an ablation of all heads and MLPs with {expected}")
        if not readout.cap and not np.isclose(known.summary["baseline"], float(whole.mean()), rtol=1e-3, atol=1e-3):
            raise InputError("`total` has another baseline, so it is an ablation of another model or other examples")
        return effects[names].to_numpy()
    measured = ablation.measure([[part] for part in readout.writers], [evaluator.metric], title="Total effects")
    return (measured.clean[0] - measured.edited[0]).mean(1).numpy()


def _neuron_table(moments: dict[int, Tensor], evaluator: Evaluator) -> pd.DataFrame:
    """From running sums: keeping every neuron's value on every example would make memory grow with the data."""
    if not moments:
        return pd.DataFrame()
    sums = torch.cat(list(moments.values()), 1).numpy()
    count = len(evaluator.batch)
    stack = "dec." if evaluator.config.has_encoder else ""
    low, high = intervals.Means.of_sums(sums, np.ones(count), evaluator.numbers).bounds()
    names = [f"{stack}L{layer}N{index}" for layer, own in moments.items() for index in range(own.shape[1])]
    return pd.DataFrame({"component": names, "effect": sums[0] / count, "low": low, "high": high})


def _lens_table(evaluator: Evaluator, parts: _Parts) -> pd.DataFrame:
    stack = "dec." if evaluator.config.has_encoder else ""
    names = ["embed", *(f"{stack}L{layer}.resid_post" for layer in range(evaluator.config.n_layers))]
    ranks = parts.ranks.numpy()
    return evaluator.effects(names, parts.lens).table.assign(
        layers=range(len(names)), accuracy=(ranks == 1).mean(1), median_rank=np.median(ranks, 1)
    )
