"""`hw.generate`. It is here because it takes both a model, which `interp` knows, and a run, which `tasks` does."""

import os
import sys
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from analyses.cli.task_package import require_our_tasks
from analyses.common import options
from interp.backends.choice import choose_backend
from interp.data.batch import Batch
from interp.data.texts import Prompts, as_batch
from interp.devices import Device, checked_device
from interp.edits.edit import Edit, edit_list
from interp.errors import InputError, whole_number
from interp.measure import generation
from interp.measure.bind import bind
from interp.measure.generated import MAX_TOKENS
from interp.measure.sampling import Sampling
from interp.models.model import AnyModel
from interp.models.opening import open_model


@options.exact_and_documented
def generate(
    model: AnyModel,
    prompts: Prompts,
    *,
    edits: Edit | Iterable[Edit] | None = None,
    max_tokens: int | None = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    beam: int | None = None,
    chat: bool = False,
    system: str | None = None,
    chat_options: Mapping[str, Any] | None = None,
    seed: options.Seed = 0,
    executor: options.Executor = "auto",
    device: Device | None = None,
) -> list[str]:
    """Continue some prompts, with or without edits.

    A text ends at one of the model's own end tokens. Its other generation settings, such as a repetition penalty, are
    not applied.

    Args:
        model: A model, as any analysis takes; or a `Run`, or its folder.
        prompts: A text or a conversation, a list of them, or a `Batch`. Any answers, such as a conversation's final
            assistant turn, are not part of the prompt.
        edits: An `Edit`, or a list of edits that are made together. `positions="generated"` is the prompt's last token
            and every new one.
        max_tokens: The most tokens to write: by default 32, or as many as a task's answers have.
        temperature: At 0 the likeliest token is taken. Above it tokens are sampled, and a row's sample depends only on
            its prompt, its number and `seed`.
        top_k: Sample from only this many of the likeliest tokens.
        top_p: Sample from the fewest tokens that have this much probability between them.
        beam: Above 1, the width of a beam search.
        chat: Put each text in the model's chat template, as the user's turn. Conversations always are.
        system: A system prompt for the conversations that have none.
        chat_options: The chat template's own options, such as `{"enable_thinking": False}`.
        device: For a run, `"cpu"` or a CUDA device. A model is run where it is.

    Returns:
        A list with a text for each prompt: what follows it, without the end token.
    """
    sampling = Sampling(temperature, top_k, top_p, seed)
    given = [] if edits is None else edit_list(edits)
    if _is_run(model):
        model, prompts = _of_run(model, prompts, device)
    elif device is not None:
        raise InputError("device is for a run; a model is run where it is, as after load_pretrained(name, device=)")
    opened = open_model(model)
    batch = as_batch(prompts, opened, chat=chat, system=system, chat_options=chat_options)
    limit = _usual_limit(batch) if max_tokens is None else whole_number("max_tokens", max_tokens, 1)
    if beam is None:
        beam = getattr(batch.codec, "beam", 1) if sampling.is_greedy else 1
    width = whole_number("beam", beam, 1)

    room = generation.extended_for_text(batch, limit, opened.config)
    backend = choose_backend(opened, room, executor)
    job = generation.Generation.of(backend, batch, limit, width, sampling)
    bound = bind(backend, batch, given, room)
    for warning in dict.fromkeys(text for edit in bound for text in edit.warnings):
        warnings.warn(warning, stacklevel=3)
    return job.texts(job.run(backend, bound, "Generating"))


def _is_run(given: object) -> bool:
    """There can be no `Run` until its module has been imported."""
    runs = sys.modules.get("tasks.training.runs")
    return isinstance(given, str | os.PathLike) or (runs is not None and isinstance(given, runs.Run))


def _of_run(given: object, prompts: Prompts, device: Device | None) -> tuple[AnyModel, Batch]:
    if isinstance(given, str | os.PathLike) and not Path(given).exists():
        raise InputError(f"there is no run folder {given}; a pretrained model must come from load_pretrained first")
    require_our_tasks()
    from tasks.training.evaluation import questions
    from tasks.training.runs import as_run, model_for

    run = as_run(given)
    batch = prompts if isinstance(prompts, Batch) else questions(run.task, prompts)
    return model_for(run, checked_device(device or "cpu")), batch


def _usual_limit(batch: Batch) -> generation.Limit:
    """A task's model has the task as its codec."""
    codec = batch.codec
    return codec.answer_limits(batch) if hasattr(codec, "answer_limits") else MAX_TOKENS
