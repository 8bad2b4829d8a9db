"""A command line as a list of jobs: one for each model, checkpoint or revision."""

from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path

from analyses.cli.comparison import folder_names, steps_of
from analyses.cli.opened import open_run
from interp.content import content_hash
from interp.errors import InputError


@dataclass(frozen=True)
class Job:
    """One technique on one model. It may be sent to another process."""

    technique: str
    given: Namespace
    command_line: str
    model: str
    out: Path
    step: int | None = None
    revision: str | None = None

    @property
    def input_files(self) -> list[Path]:
        """What the command may read, and so must not replace: its examples, and any flag that is a `Path`."""
        examples = [Path(name) for name in (self.given.data, self.given.reference) if name]
        others = [value for name, value in vars(self.given).items() if isinstance(value, Path) and name != "out"]
        return examples + others

    @property
    def journal_folder(self) -> Path:
        """Where it saves its progress. The name only keeps commands apart; what is reused, the journal decides."""
        asked = {key: value for key, value in vars(self.given).items() if key not in ("out", "workers", "scheduler")}
        name = content_hash(self.technique, sorted(asked.items()), self.model, self.step, self.revision)
        return self.given.out / ".progress" / name[:16]


def is_comparison(given: Namespace) -> bool:
    return given.checkpoints or len(given.models) > 1 or len(_revisions(given)) > 1


def first_job(technique: str, given: Namespace, command_line: str) -> Job:
    """The only one, unless the command is a comparison."""
    revisions = _revisions(given)
    if len(revisions) > 1 and (given.checkpoints or len(given.models) > 1):
        raise InputError("several revisions take one model on the hub")
    revision = revisions[0] if revisions else None
    return Job(technique, given, command_line, given.models[0], given.out, revision=revision)


def compared_jobs(first: Job) -> list[Job]:
    """Each has a sub-folder of its own."""
    if first.given.checkpoints:
        return _for_each_checkpoint(first)
    if len(first.given.models) > 1:
        return _for_each_model(first)
    return _for_each_revision(first)


def _for_each_checkpoint(first: Job) -> list[Job]:
    run = open_run(first.model, first.given) if len(first.given.models) == 1 else None
    if run is None:
        raise InputError("--checkpoints takes one run folder or task")
    return [replace(first, step=step, out=first.out / f"step-{step}") for step in run.steps]


def _for_each_model(first: Job) -> list[Job]:
    models = first.given.models
    folders = folder_names(models)
    return [replace(first, model=model, out=first.out / folder) for model, folder in zip(models, folders, strict=True)]


def _for_each_revision(first: Job) -> list[Job]:
    revisions = _revisions(first.given)
    folders = folder_names([revision.replace("/", "-") for revision in revisions])
    jobs = [
        replace(first, revision=revision, step=step, out=first.out / folder)
        for revision, step, folder in zip(revisions, steps_of(revisions), folders, strict=True)
    ]
    return sorted(jobs, key=lambda job: job.step or 0)


def _revisions(given: Namespace) -> list[str]:
    return list(dict.fromkeys(given.revision or ()))
