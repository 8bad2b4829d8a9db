"""Finding an SAE's files, in a folder or on the hub."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from interp.errors import InputError
from interp.models.downloads import download_failure, first_line, refusal

CONFIG = "cfg.json"
WEIGHTS = "sae_weights.safetensors"
NEEDS_SAE_LENS = "needs sae-lens: pip install 'headwise[saes]'"


def first_file(name: str, files: Sequence[str]) -> Path | None:
    """Of these, the first that the SAE has. If none is found and one could not be asked for, that is an error."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    if Path(name).is_dir():
        return next((Path(name, file) for file in files if Path(name, file).is_file()), None)
    parts = name.strip("/").split("/")
    if Path(name).is_absolute() or len(parts) < 2 or Path(parts[0]).is_dir():
        raise InputError(
            f"there is no folder {name}; an SAE on the hub is named as in owner/repository/folder, and one in "
            "sae-lens's catalogue as in release/id"
        )
    repository = "/".join(parts[:2])
    unreached = None
    with downloading(name, repository):
        for file in files:
            try:
                return Path(hf_hub_download(repository, "/".join([*parts[2:], file])))
            except LocalEntryNotFoundError as error:
                unreached = error
            except EntryNotFoundError:
                continue
        if unreached:
            raise unreached
    return None


def required_file(name: str, file: str) -> Path:
    if path := first_file(name, [file]):
        return path
    raise InputError(f"the SAE {name} has no {file}")


def optional_file(name: str, file: str) -> Path | None:
    """Offline, a file that was never downloaded is taken not to exist."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return first_file(name, [file])
    except InputError as error:
        if isinstance(error.__cause__, LocalEntryNotFoundError):
            return None
        raise


@contextmanager
def downloading(name: str, repository: str) -> Iterator[None]:
    """A failure becomes an `InputError` that says why: missing, gated, offline or broken off."""
    try:
        yield
    except Exception as error:
        cause = refusal(error, repository) or download_failure(error)
        if not cause and not isinstance(error, OSError | ValueError):
            raise
        release = "" if find_spec("sae_lens") else f". A name from sae-lens's catalogue {NEEDS_SAE_LENS}"
        raise InputError(f"cannot load the SAE {name}: {cause or first_line(error)}{release}") from error
