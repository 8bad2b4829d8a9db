"""Explain one prompt, with every part checked by intervention."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar, get_args

import pandas as pd
import torch

from analyses.common import options
from analyses.common.evaluator import Evaluator
from analyses.explain.graph import neuron_graph
from analyses.explain.heads import screen_heads
from analyses.explain.hiding import hide_each
from analyses.explain.means import reference_for
from analyses.explain.neurons import screen_neurons
from analyses.explain.prediction import predict
from analyses.explain.question import Prompt, Question, example_of
from analyses.explain.result import Explanation
from analyses.explain.spans import Unit, spans, usual_unit
from analyses.explain.view import ExplainView
from interp.data.batch import Batch
from interp.errors import require_choice, whole_number
from interp.flags import Flag, at_least
from interp.measure.lens import lens_scores, prompt_lens
from interp.measure.selection import ChatOptions
from interp.models.model import AnyModel
from interp.models.opening import open_model
from interp.models.sites import sites
from interp.report.left_out import attempt
from interp.results.rows import measured_rows

T = TypeVar("T")


@options.exact_and_documented
def explain(
    model: AnyModel,
    prompt: Prompt,
    *,
    answer: Annotated[str | None, Flag(metavar="TEXT")] = None,
    wrong: Annotated[str | None, Flag(metavar="TEXT")] = None,
    by: Unit | None = None,
    generate: Annotated[int | None, Flag(metavar="N", type=at_least(1))] = None,
    chat: Annotated[bool, Flag()] = False,
    system: Annotated[str | None, Flag(metavar="TEXT")] = None,
    chat_options: ChatOptions = None,
    bos: Annotated[bool, Flag("Put no BOS token before the prompt.")] = True,
    reference: options.Reference = None,
    screen: Annotated[int, Flag(metavar="N", type=at_least(0))] = 50,
    seed: options.Seed = 0,
    executor: options.Executor = "auto",
) -> Explanation:
    """Why did the model say that? Its prediction and logit lens, and the tokens, heads and neurons that it needs.

    Args:
        model: Any language model, or a task's run.
        prompt: A text, a conversation as a list of messages, or a `Batch` of one example.
        answer: What to explain. By default the model's own next token, its reply to a conversation, or a task's answer.
        wrong: An answer to compare it with. Effects are then in the logit difference, and not in log-probability.
        by: `"token"`, `"sentence"` or `"turn"`: the pieces of the prompt to hide. By default tokens, but sentences in a
            conversation or past 256 tokens.
        generate: Explain the model's greedy continuation of up to this many tokens. By default 1, or 32 for a reply.
        chat: Put a text in the model's chat template, as the user's turn. A conversation always is.
        system: The system prompt, if the conversation has none.
        chat_options: The chat template's own options, as in `{"enable_thinking": False}`.
        bos: Whether the prompt begins with the model's BOS token.
        reference: Examples over whose tokens a head's mean is taken. By default a small built-in text, or a task's own.
        screen: How many heads, and how many neurons, are measured on the strength of their estimates. Up to half as
            many again are measured where the estimates are in doubt. With 0, heads, neurons and the graph are skipped.

    Returns:
        An `Explanation`. An effect is the answer's value less its value under the edit, and positions count from 0.
    """
    model = open_model(_model_of_run(model))
    screen = whole_number("screen", screen, 0)
    if by is not None:
        require_choice("by", by, get_args(Unit))
    if generate is not None:
        generate = whole_number("generate", generate, 1)
    reading: dict[str, Any] = {"bos": bos, "chat": chat, "system": system, "chat_options": chat_options}
    batch = example_of(model, prompt, answer, wrong, generate, executor, **reading)
    evaluator = Evaluator.of(model, batch, "logprob" if batch.wrong is None else "logit_diff", executor, seed)
    question = Question.of(evaluator)
    return _explained(evaluator, question, by or usual_unit(question), reference, screen)


def _model_of_run(given: Any) -> AnyModel:
    """An analysis does not import `tasks`, so a `Run` is known by its method."""
    return given.model if hasattr(type(given), "task_with") else given


@torch.no_grad()
def _explained(evaluator: Evaluator, question: Question, by: Unit, reference: Batch | None, screen: int) -> Explanation:
    backend = evaluator.backend
    pieces = spans(question, by)
    reference, mean_over = reference_for(backend, question, reference, evaluator.seed)
    left_out: list[str] = []

    def part(what: str, make: Callable[[], T]) -> T | None:
        return attempt(what, make, left_out.append)

    prediction = predict(evaluator)
    tables: dict[str, pd.DataFrame | None] = {"predictions": prediction.likeliest, "answer": prediction.answer}
    tables["lens"] = part("the logit lens", lambda: prompt_lens(backend, evaluator.batch))
    hidden = part(f"the {by}s", lambda: hide_each(evaluator, question, pieces))
    if hidden:
        tables |= {"tokens": hidden.table, "tokens-by-answer-token": hidden.per_token}
    tokens = tables.get("tokens")

    heads = neurons = graph = None
    if screen:
        heads = part("the heads", lambda: screen_heads(evaluator, question, reference, screen))
        neurons = part("the neurons and their graph", lambda: screen_neurons(evaluator, question, tokens, screen))
    if heads:
        tables["heads"] = heads.table
    if neurons:
        tables |= {"neurons": neurons.table, "promoted": neurons.promoted}
        candidates = measured_rows(neurons.table)
        graph = part("the graph", lambda: neuron_graph(evaluator, candidates, tokens if by == "token" else None))
    if graph:
        tables |= graph.tables

    clean = prediction.baseline
    found = {name: table for name, table in tables.items() if table is not None}
    summary = evaluator.summary(clean, by=by, screen=screen, head_mean=mean_over if heads else None)
    view = ExplainView(
        label=f"drop in {evaluator.metric.name}",
        question=question,
        heads=heads,
        neurons=neurons,
        graph=graph,
        pooled_ranks=_pooled_ranks(evaluator) if "lens" in found else None,
        has_other_mixers=bool(sites(evaluator.config, "mixer_out")),
    )
    measured = _measured(found)
    edited = clean - torch.tensor(measured[["effect"]].to_numpy())
    effects = evaluator.drops(measured.drop(columns="effect"), clean, edited)
    ranked = [name for name in measured.component.unique() if not name.startswith(by)]
    warnings = [*evaluator.batch.warnings, *backend.model.warnings, *left_out]
    files = graph.files if graph else {}
    return Explanation("Explanation", measured, effects, view, summary, warnings, found, ranked, files=files)


def _pooled_ranks(evaluator: Evaluator) -> list[int] | None:
    if evaluator.config.architecture != "classifier":
        return None
    _, _, ranks = lens_scores(evaluator.backend, evaluator.batch, evaluator.metric)
    return ranks[:, 0].long().tolist()


def _measured(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Every token, head and neuron that was measured, the largest effect first."""
    columns = ["component", "effect", "position"]
    parts = [measured_rows(tables[name])[columns] for name in ("tokens", "heads", "neurons") if name in tables]
    table = pd.concat(parts) if parts else pd.DataFrame(columns=columns).astype({"effect": float, "position": int})
    return table.sort_values("effect", key=abs, ascending=False, kind="stable", ignore_index=True)
