"""Why a download from the Hugging Face hub has failed, whichever library raised the error."""

import errno
from collections.abc import Iterator

_TRANSPORT = ("TransportError", "RequestException", "ConnectionError", "TimeoutError")
"""By name, since huggingface_hub has used requests, httpx and httpx2 in turn."""
_BROKEN = ("Consistency check failed", "CAS service error", "CAS Client Error", "Data processing error")
"""A file that came short, and the plain RuntimeErrors of the hub's Xet storage."""


def download_failure(error: BaseException) -> str | None:
    """The cause and its remedy, or None if the error is not the network's, the hub's or the disk's."""
    from huggingface_hub import constants
    from huggingface_hub.errors import LocalEntryNotFoundError

    causes = list(_causes(error))
    if any(getattr(cause, "errno", None) == errno.ENOSPC or "No space left" in str(cause) for cause in causes):
        return f"the disk that holds {constants.HF_HUB_CACHE} is full; free some space, or set HF_HOME to another disk"
    for cause in causes:
        status = getattr(getattr(cause, "response", None), "status_code", 0)
        if status == 429 or status >= 500:
            return f"the hub answered with the error {status}; try again later"
    if any(isinstance(cause, LocalEntryNotFoundError) for cause in causes):
        if constants.HF_HUB_OFFLINE:
            return "it is not on this machine, and HF_HUB_OFFLINE is set"
        return "it is not on this machine, and the hub cannot be reached; check the connection and try again"
    for cause in causes:
        is_transport = any(kind.__name__ in _TRANSPORT for kind in type(cause).__mro__)
        if (is_transport and getattr(cause, "response", None) is None) or any(sign in str(cause) for sign in _BROKEN):
            return f"the download broke off ({first_line(cause)}); check the connection and try again"
    return None


def refusal(error: BaseException, repository: str) -> str | None:
    """Why the hub would not give a repository, with the remedy. None if that is not the error."""
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    login = "log in with `hf auth login` or set HF_TOKEN"
    page = f"https://huggingface.co/{repository}"
    for cause in _causes(error):
        if isinstance(cause, GatedRepoError):
            return f"it is gated. Ask for access at {page}, then {login}"
        if isinstance(cause, RepositoryNotFoundError):
            return f"there is no such folder, and no public repository {repository}; for a private one, {login}"
        if isinstance(cause, RevisionNotFoundError):
            return f"it has no such revision; its branches are listed at {page}/tree/main"
        if getattr(getattr(cause, "response", None), "status_code", 0) == 403:
            return (
                f"access to {repository} was refused (403), by the hub or a proxy on the way; check your token's rights"
            )
    return None


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        is_vague = str(error).startswith("Can't load")  # Transformers raises these with no `from`
        error = error.__cause__ or (error.__context__ if is_vague else None)
