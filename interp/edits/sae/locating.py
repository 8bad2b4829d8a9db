"""Finding an SAE's files, in a folder or on the hub."""

from pathlib import Path

from interp.errors import InputError
from interp.models.downloads import download_failure, first_line

CONFIG = "cfg.json"
WEIGHTS = "sae_weights.safetensors"


def required_file(name: str, file: str) -> Path:
    """One file of the SAE with this folder, or this name on the hub."""
    path = Path(name)
    if path.is_file():
        raise InputError(f"{name} is a file; give the folder that holds {CONFIG} and {WEIGHTS}")
    if not path.is_dir():
        return _downloaded(name, file)
    if not (path / file).is_file():
        inner = sorted(str(found.parent) for found in path.glob(f"*/{CONFIG}"))
        hint = f"choose one of the SAEs in it, such as {inner[0]}" if inner else "save it with SAELens's save_model"
        raise InputError(f"the folder {name} has no {file}; {hint}")
    return path / file


def optional_file(name: str, file: str) -> Path | None:
    from huggingface_hub.errors import EntryNotFoundError

    if Path(name).is_dir():
        path = Path(name, file)
        return path if path.is_file() else None
    try:
        return required_file(name, file)
    except InputError as error:
        if isinstance(error.__cause__, EntryNotFoundError):
            return None
        raise


def _downloaded(name: str, file: str) -> Path:
    parts = name.strip("/").split("/")
    if Path(name).is_absolute() or len(parts) < 2 or Path(parts[0]).is_dir():
        raise InputError(f"there is no folder {name}; an SAE on the hub is named as in owner/repository/folder")
    from huggingface_hub import hf_hub_download

    repository = "/".join(parts[:2])
    try:
        return Path(hf_hub_download(repository, "/".join([*parts[2:], file])))
    except Exception as error:
        if failure := download_failure(error):
            raise InputError(f"cannot load {file} of the SAE {name}: {failure}") from error
        if not isinstance(error, OSError | ValueError):
            raise
        raise InputError(
            f"there is no folder {name}, and its {file} cannot be had from the hub ({first_line(error)}). An SAE "
            "there is named with its folder in the repository, as in owner/repository/blocks.8.hook_resid_pre"
        ) from error
