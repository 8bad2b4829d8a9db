"""Activation and path patching: move activations between a clean and a corrupt run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, cast

import numpy as np
import pandas as pd
from torch import Tensor

from analyses.common import options
from analyses.common.evaluator import Evaluator
from analyses.common.evidence import head_panels, token_table
from analyses.common.measured_rows import MeasuredRows
from analyses.common.neuron_evidence import neuron_tables, neurons_to_note
from analyses.common.neurons import is_layer, layers_to_rank, neuron_labels
from analyses.common.position_axes import Axes, cells, position_axes
from analyses.common.token_effects import token_effects
from analyses.patch.view import PatchingView
from interp.data.batch import Batch
from interp.edits.checks import check_unequal_pairs
from interp.edits.edit import BoundEdit, Edit
from interp.edits.operations import Resample
from interp.edits.positions import Indices, as_indices
from interp.errors import InputError, option, require_choice
from interp.flags import Flag
from interp.measure.bind import bind
from interp.measure.candidates import Candidates, Neurons, Trials
from interp.measure.notes import Notes
from interp.measure.screening import screened_sweep
from interp.measure.sweep import Measured
from interp.models.model import AnyModel
from interp.models.sites import MIXTURE_KINDS, WRITER_KINDS, Component, Kind, Names, split_names, why_none
from interp.report.scores import Scores
from interp.report.words import listed
from interp.results.effects import Effects

SITES = (
    "head", "q", "k", "v", "pattern", "attn_out", "mlp_out", "resid_pre", "resid_mid", "resid_post", "expert", "router"
)  # fmt: skip
_KINDS = {site: cast(Kind, "z" if site == "head" else site) for site in SITES}

Receivers = Sequence[Component] | None
"""Where paths end: at some inputs of heads or, if it is empty, at the logits. None for the whole effect."""


@options.exact_and_documented
def patch(
    model: AnyModel,
    data: Batch,
    *,
    site: Annotated[str, Flag(choices=SITES)] = "head",
    components: Annotated[Names | None, Flag(metavar="NAMES")] = None,
    by_position: Annotated[bool, Flag()] = False,
    positions: options.Positions = None,
    direction: Annotated[Literal["denoise", "noise"], Flag()] = "denoise",
    to: Annotated[
        Names | None,
        Flag(metavar="NAMES"),
    ] = None,
    metric: options.Metric = None,
    by_token: options.ByToken = False,
    seed: options.Seed = 0,
    executor: options.Executor = "auto",
    screen: options.Screen = None,
) -> Scores:
    """Patch activations between clean and corrupt prompts, to find what carries the difference between them.

    Args:
        data: Examples with corrupt prompts. If those differ in length from the clean ones, give `positions` that
            are named or counted from the end.
        site: What to patch in each layer: `"head"`, `"q"`, `"k"`, `"v"`, `"pattern"`, `"attn_out"`, `"mlp_out"`,
            `"resid_pre"`, `"resid_mid"` or `"resid_post"`; in a mixture of experts, also `"expert"` or `"router"`.
        components: Names to patch in place of a site, or `"neurons"` to screen neurons and give the largest 100.
        by_position: Patch each position by itself.
        direction: `"denoise"` puts a clean activation into the corrupt run, and asks whether it is enough. `"noise"`
            does the reverse, and asks whether it is needed.
        to: For path patching, inputs such as `"L9H9.q"` or `"logits"`. Only what reaches them without passing through
            another head is patched.

    Returns:
        `Scores` whose effects are shares of the gap in the metric between clean and corrupt prompts.
    """
    require_choice("site", site, _KINDS)
    require_choice("direction", direction, ("denoise", "noise"))
    evaluator = Evaluator.of(model, data, metric, executor, seed)
    places = as_indices(positions)
    evaluator.batch.corrupted()  # refuses examples that have no corrupt prompts
    check_unequal_pairs(evaluator.batch, places)
    receivers = _receivers(evaluator, to)
    parts = _parts(evaluator, site, components, places, receivers, by_position)
    patching = _Patching.prepare(evaluator, parts, places, direction == "denoise", by_position, receivers)
    ranking = patching.measure(screen, by_token)
    summary = evaluator.summary(
        ranking.screened.clean,
        corrupt=float(ranking.screened.corrupt.mean()),
        site=site if components is None else None,
        direction=direction,
        by_position=by_position,
        positions=places,
        to=_receiver_names(receivers),
        screen=screen,
        **ranking.summary,
    )
    return patching.result(ranking, summary)


@dataclass(frozen=True, eq=False)
class _Patching:
    """One edit of all the components in question, to be made to one of the `candidates` at a time."""

    evaluator: Evaluator
    corrupt: Batch
    denoise: bool
    receivers: Receivers
    edit: BoundEdit
    axes: Axes
    """Empty unless it is by position."""
    candidates: Candidates
    labels: pd.DataFrame
    notes: Notes

    @classmethod
    def prepare(
        cls,
        evaluator: Evaluator,
        parts: list[Component],
        places: Indices,
        denoise: bool,
        by_position: bool,
        receivers: Receivers,
    ) -> "_Patching":
        corrupt = evaluator.batch.corrupted()
        edited, source = (corrupt, evaluator.batch) if denoise else (evaluator.batch, corrupt)
        edit = _resampling(evaluator, parts, edited, source, places)
        axes = position_axes(evaluator, parts, places) if by_position else {}
        candidates, labels = _candidates(evaluator, edit, axes)
        notes = Notes(neurons_to_note(evaluator, parts))
        return cls(evaluator, corrupt, denoise, receivers, edit, axes, candidates, labels, notes)

    def measure(self, screen: int | None, by_token: bool) -> MeasuredRows:
        evaluator = self.evaluator
        screened = screened_sweep(
            evaluator.backend,
            evaluator.batch,
            self.candidates,
            evaluator.metric,
            screen,
            corrupt=self.corrupt,
            edit_corrupt=self.denoise,
            to=self.receivers,
            by_token=by_token,
            check=evaluator.check_gap,
            title="Patching",
            _notes=self.notes,
        )
        return MeasuredRows(screened, self.labels)

    def result(self, ranking: MeasuredRows, summary: dict[str, Any]) -> Scores:
        evaluator = self.evaluator
        screened = ranking.screened
        effects = _shares(evaluator, self.candidates, ranking, self.denoise)
        table = effects.means()
        table["patched"] = np.where(effects.measured, effects.mean_of(screened.edited.numpy()), np.nan)
        tables = ranking.tables | neuron_tables(evaluator, table, self.edit.positions, self.notes.neurons)
        if screened.tokens is not None:
            tables |= token_effects(evaluator, effects, _moved(screened.tokens, self.denoise))
        view = PatchingView(
            label="share restored" if self.denoise else "share destroyed",
            tokens=token_table(evaluator),
            panels=head_panels(evaluator, table),
            axes=self.axes,
        )
        about_gap = evaluator.check_gap(screened.clean, screened.corrupt)
        warnings = [*evaluator.warnings(screened.clean), *about_gap, *self.edit.warnings, *ranking.warnings]
        title = "Patching" if self.receivers is None else "Path patching"
        return Scores(title, table, effects, view, summary, warnings, tables)


def _receiver_names(receivers: Receivers) -> list[str] | None:
    if receivers is None:
        return None
    return [str(part) for part in receivers] or ["logits"]


def _receivers(evaluator: Evaluator, to: Names | None) -> Receivers:
    if to is None:
        return None
    names = split_names(to)
    if [name.lower() for name in names] == ["logits"]:
        return ()
    return tuple(evaluator.select(names, "q", "k", "v"))


def _parts(
    evaluator: Evaluator, site: str, components: Names | None, places: Indices, receivers: Receivers, by_position: bool
) -> list[Component]:
    """All that will be patched."""
    if components is None:
        parts = evaluator.select(None, _KINDS[site])
        if not parts and site in MIXTURE_KINDS:
            raise InputError(why_none(evaluator.config, _KINDS[site]))
        if not parts:
            raise InputError(f"this model has no {site}: it has no MLPs, or runs them beside attention")
        if receivers is not None:
            parts = _senders(parts, receivers, named=False)
        return evaluator.reaching(parts, places)
    names = split_names(components)
    layers = layers_to_rank(evaluator, names, places)
    if layers and (by_position or receivers is not None):
        raise InputError(
            f"neurons are ranked by their whole effect, without {option('by_position')} or {option('to', 'NAMES')}; "
            "rank them first, and then name the top ones"
        )
    parts = layers or evaluator.select(names, *_KINDS.values(), "mixer_out", "ple_out", "neurons")
    if odd := [part for part in parts if site != "head" and part.site.kind != _KINDS[site]]:
        raise InputError(
            f"{odd[0]} is not at {option('site', site)}; a component's name says its site, as in "
            f"{next(iter(evaluator.select(None, _KINDS[site])), 'L0H0.q')}, so name the components alone"
        )
    return parts if receivers is None else _senders(parts, receivers, named=True)


def _resampling(
    evaluator: Evaluator, parts: list[Component], edited: Batch, source: Batch, places: Indices
) -> BoundEdit:
    (edit,) = bind(evaluator.backend, edited, [Edit(list(map(str, parts)), Resample(source), places)])
    # `bind` may copy the source, but the sweep recognises its own other run by identity.
    return replace(edit, operation=Resample(source))


def _candidates(evaluator: Evaluator, edit: BoundEdit, axes: Axes) -> tuple[Candidates, pd.DataFrame]:
    """Each component alone, at each position if there are `axes`; or the neurons of whole layers. With their labels."""
    if is_layer(edit.components[0]):
        neurons = Neurons(edit, evaluator.config)
        return neurons, neuron_labels(neurons)
    if not axes:
        labels = pd.DataFrame({"component": list(map(str, edit.components))})
        return Trials([[edit.only([part])] for part in edit.components]), labels
    each, labels = cells(edit.components, axes, edit.positions)
    return Trials([[replace(edit, components=(part,), positions=(index,))] for part, index in each]), labels


def _shares(evaluator: Evaluator, candidates: Candidates, ranking: MeasuredRows, denoise: bool) -> Effects:
    """How much of the gap between the clean and the corrupt run each patch restores or destroys."""
    screened = ranking.screened
    moved = screened.edited - screened.corrupt if denoise else screened.clean - screened.edited
    reached = evaluator.reached([candidates.trial(number) for number in screened.rows])
    effects = evaluator.effects(ranking.rows, moved, gaps=screened.clean - screened.corrupt, counted=reached)
    return ranking.chosen(effects)


def _moved(tokens: Measured, denoise: bool) -> Tensor:
    """How far each patch takes each token from the run that is patched, towards the other."""
    return tokens.edited - tokens.corrupt[:, None] if denoise else tokens.clean[:, None] - tokens.edited


def _senders(parts: list[Component], receivers: Sequence[Component], named: bool) -> list[Component]:
    """Those with a path to a receiver that passes through no other head."""

    def reaches(sender: Component) -> bool:
        if not receivers:
            return sender.site.stack != "enc"
        return any(sender.site.feeds(receiver.site) for receiver in receivers)

    if any(part.site.kind not in (*WRITER_KINDS, *MIXTURE_KINDS, "neurons") for part in parts):
        raise InputError("a path starts at a head, an MLP or a neuron: use the site head or mlp_out")
    senders = [part for part in parts if reaches(part)]
    target = listed(receivers or ["the logits"])
    if named and len(senders) < len(parts):
        lost = listed(part for part in parts if part not in senders)
        raise InputError(f"no direct path leads from {lost} to {target}")
    if not senders:
        raise InputError(f"no direct path leads from any component of this kind to {target}")
    return senders
