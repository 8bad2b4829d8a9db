"""Which files of a folder are ours to replace or remove: those that we wrote, and that nobody has changed since."""

import hashlib
import json
import os
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePath

from filelock import FileLock, Timeout

from interp.errors import InputError, shown
from interp.files import json_bytes, write_files

SUFFIX = ".headwise"
LOCK = ".headwise.lock"
_QUIET_WAIT = 2.0
MOMENT = 10.0
"""Files whose times differ by fewer seconds than this were written, or copied, together."""

Hashes = dict[str, set[str]]
"""The SHA-256 of each file by name; two while a write is under way, so that a kill leaves it ours either way."""


@dataclass(frozen=True)
class Ledger:
    """The hidden record, `.NAME.headwise`, of the files that make up one thing in a folder, such as a run."""

    folder: Path
    name: str
    recognise: Callable[[Path], Iterable[str]]
    """Names the thing's files in a folder that has no ledger of it, as Headwise 0.1 wrote none."""
    mark: str | None = None
    """The file that is there only while the thing is whole."""

    @property
    def path(self) -> Path:
        return self.folder / f".{self.name}{SUFFIX}"

    def files(self) -> set[str]:
        """Those that are still as we wrote them."""
        return {name for name, hashes in self._hashes().items() if _hash(self.folder / name) in hashes}

    def check(self, names: Iterable[str]) -> None:
        """Refuse unless these files can be written with nothing of the user's lost. An empty file is no loss."""
        names = list(names)
        for folder in dict.fromkeys([self.folder, *((self.folder / name).parent for name in names)]):
            require_writable(folder)
        taken = [name for name in names if not is_vacant(self.folder / name)]
        known = _merged(self._hashes(), self._others()) if taken else {}
        if theirs := [name for name in taken if _hash(self.folder / name) not in known.get(name, ())]:
            raise in_the_way(self.folder, theirs)

    def add(self, files: Mapping[str, bytes]) -> None:
        """Write files, all or none. The ledger goes first."""
        self.check(name for name, content in files.items() if _hash(self.folder / name) != _digest(content))
        hashes = _merged(self._hashes(), {name: {_digest(content)} for name, content in files.items()})
        write_files(self.folder, {self.path.name: _to_bytes(hashes), **files})

    def replace(
        self, files: Mapping[str, bytes], keep: Collection[str] = (), clear: Callable[[], None] = lambda: None
    ) -> None:
        """Make these files, with those to `keep`, all that there is of the thing.

        Once the new files are on the disk, `clear` is called and the old ones are removed, the mark first. Only then
        are the new moved in, the mark last. So a kill leaves at worst a part of one or the other, and never a mixture.
        """
        self.check(name for name, content in files.items() if _hash(self.folder / name) != _digest(content))
        others = self._others()
        old = {name: {str(_hash(self.folder / name))} for name in self.files()}
        stale = [name for name in old if name not in keep and not old[name] & others.get(name, set())]
        hashes = {name: old[name] for name in keep if name in old}
        hashes |= {name: {_digest(content)} for name, content in files.items()}

        def remove_old() -> None:
            clear()
            for name in sorted({*stale, *files}, key=lambda name: name != self.mark):
                (self.folder / name).unlink(missing_ok=True)

        if old and not self.path.exists():  # until now, the mark has vouched for the others
            write_files(self.folder, {self.path.name: _to_bytes(old)})
        ordered = dict(sorted(files.items(), key=lambda item: item[0] == self.mark))
        cut_short = [name for draft in _drafts(self.path) for name in _read(draft)]  # the ledger's is written first
        for name in [*self._hashes(), *files, *cut_short, self.path.name]:
            _remove_drafts(self.folder / name)
        write_files(self.folder, {self.path.name: _to_bytes(hashes), **ordered}, clear=remove_old)

    def is_whole(self) -> bool:
        """Whether the mark is as we wrote it. If not, the record may be of some earlier thing in this folder."""
        return self.mark is not None and _hash(self.folder / self.mark) in _read(self.path).get(self.mark, ())

    def require_intact(self, name: str, content: bytes) -> None:
        """Refuse a file's content if we hold a hash that says that it has changed."""
        hashes = _read(self.path).get(name)
        if hashes and _digest(content) not in hashes and self.is_whole():
            raise InputError(
                f"{self.folder / name} is damaged: it is not as Headwise wrote it. If you changed it on purpose, "
                f"delete {self.path}, which holds its hash"
            )

    def keep_only(self, names: Collection[str]) -> None:
        """Remove the other files, but for any that the user has changed, or has since saved by name."""
        others, kept = self._others(), {}
        for name, hashes in self._hashes().items():
            path = self.folder / name
            if (found := _hash(path)) in hashes and name in names:
                kept[name] = {str(found)}
            elif found in hashes and found not in others.get(name, ()):
                path.unlink()
            _remove_drafts(path)
        _remove_drafts(self.path)
        if kept:
            write_files(self.folder, {self.path.name: _to_bytes(kept)})
        else:
            self.path.unlink(missing_ok=True)

    def _hashes(self) -> Hashes:
        if self.path.exists():
            return _read(self.path)
        others = self._others()
        found = {name: _hash(self.folder / name) for name in self.recognise(self.folder) if name not in others}
        return {name: {digest} for name, digest in found.items() if digest and _is_inside(name)}

    def _others(self) -> Hashes:
        return _merged(*(_read(path) for path in self.folder.glob(f".*{SUFFIX}") if path != self.path))


def save_file(path: object, content: bytes, looks_ours: Callable[[Path], bool]) -> Path:
    """Write one file that the user named. `looks_ours` decides about a file there that no ledger lists."""
    file = as_path("path", path)
    require_writable(file.parent)
    if file.is_dir():
        raise InputError(f"{file} is a folder; give the name of a file")
    ledger = Ledger(file.parent, f"saved.{file.name}", lambda _: [file.name] * (file.is_file() and looks_ours(file)))
    ledger.add({file.name: content})
    ledger.keep_only([file.name])
    return file


@contextmanager
def one_writer(folder: Path) -> Iterator[None]:
    """Waits for any other writer of the folder. The operating system holds the lock, so a kill leaves none behind."""
    require_writable(folder)
    if not is_vacant(folder / LOCK):
        raise in_the_way(folder, [LOCK])
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(timeout=_QUIET_WAIT)
    except Timeout:
        print(f"Waiting for another command that is writing to {folder}", file=sys.stderr)
        lock.acquire()
    except NotImplementedError:  # some clusters' file systems have no locks
        pass
    try:
        yield
    finally:
        lock.release()


def as_path(what: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise InputError(f"{what} must be a str or a Path, not {shown(value)}")
    path = Path(value)
    try:
        path.exists()
    except OSError as error:
        raise InputError(f"cannot use {path}: {error.strerror}") from error
    return path


def require_writable(folder: Path) -> None:
    """Find out by trying, and leave no trace."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"cannot write to {folder}: {nearest} is not a folder")
    try:
        tempfile.TemporaryFile(dir=nearest).close()
        with suppress(FileNotFoundError):
            folder.stat()  # a name may be too long
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}; choose another folder") from error


def is_vacant(path: Path) -> bool:
    return not path.is_symlink() and (not path.exists() or (path.is_file() and not path.stat().st_size))


def in_the_way(folder: Path, names: list[str]) -> InputError:
    listing = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
    it = "it" if len(names) == 1 else "them"
    return InputError(
        f"{listing} in {folder} would be overwritten, but Headwise did not write {it}, or you have since changed {it}; "
        f"move {it}, or write somewhere else"
    )


def _read(path: Path) -> Hashes:
    """A damaged ledger vouches for nothing."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        record = json.loads(path.read_bytes())["sha256"]
        return {name: set(map(str, hashes)) for name, hashes in record.items() if _is_inside(name)}
    return {}


def _to_bytes(hashes: Hashes) -> bytes:
    return json_bytes({"sha256": {name: sorted(hashes[name]) for name in sorted(hashes)}})


def _merged(*parts: Hashes) -> Hashes:
    merged: Hashes = defaultdict(set)
    for part in parts:
        for name, hashes in part.items():
            merged[name] |= hashes
    return dict(merged)


def _is_inside(name: str) -> bool:
    return not PurePath(name).anchor and ".." not in PurePath(name).parts


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _hash(path: Path) -> str | None:
    """None for what we cannot have written: nothing, a folder, a link or an unreadable file."""
    if path.is_file() and not path.is_symlink():
        with suppress(PermissionError), path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _drafts(path: Path) -> list[Path]:
    """Of a write that a kill cut short."""
    pattern = rf"\.{re.escape(path.name)}\.\d+\.tmp"
    return [draft for draft in path.parent.glob(".*.tmp") if re.fullmatch(pattern, draft.name)]


def _remove_drafts(path: Path) -> None:
    for draft in _drafts(path):
        draft.unlink(missing_ok=True)
