"""Which files of a folder are ours to replace or remove: those that we wrote, and that nobody has changed since.

A file that no ledger lists is the user's.
"""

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
_NAMES_LISTED = 5

Hashes = dict[str, set[str]]
"""The SHA-256 of each file by name; two while a write is under way, so that a kill leaves it ours either way."""


@dataclass(frozen=True)
class Ledger:
    """The hidden record, `.NAME.headwise`, of the files that make up one thing in a folder, such as a run."""

    folder: Path
    name: str
    last_file: str | None = None
    """The file that is written last and removed first, and so is there only while the thing is whole."""

    @property
    def path(self) -> Path:
        return self.folder / f".{self.name}{SUFFIX}"

    def files(self) -> set[str]:
        """Those that are still as we wrote them."""
        return set(self._unchanged())

    def check(self, names: Iterable[str]) -> None:
        """Refuse unless these files can be written with nothing of the user's lost. An empty file is no loss."""
        paths = {name: self.folder / name for name in names}
        parents = [path.parent for path in paths.values()]
        for folder in dict.fromkeys([self.folder, *parents]):
            require_writable(folder)
        taken = [name for name, path in paths.items() if not is_vacant(path)]
        if not taken:
            return
        known = _merged(_read(self.path), self._other_ledgers())
        users_files = [name for name in taken if _hash_file(paths[name]) not in known.get(name, ())]
        if users_files:
            raise in_the_way(self.folder, users_files)

    def add(self, files: Mapping[str, bytes]) -> None:
        """Write files, all or none. The ledger goes first."""
        self._check_changes(files)
        hashes = _merged(_read(self.path), _hash_contents(files))
        write_files(self.folder, {self.path.name: _to_bytes(hashes), **files})

    def replace(
        self, files: Mapping[str, bytes], keep: Collection[str] = (), clear: Callable[[], None] = lambda: None
    ) -> None:
        """Make these files, with those to `keep`, all that there is of the thing.

        Once the new files are on the disk, `clear` is called and the old ones are removed. Only then are the new moved
        in. So a kill leaves at worst a part of one or the other, and never a mixture.
        """
        self._check_changes(files)
        old = self._unchanged()
        kept = {name: hashes for name, hashes in old.items() if name in keep}
        stale = self._only_ours(old) - set(keep)

        def remove_old() -> None:
            clear()
            for name in reversed(self._in_writing_order([*stale, *files])):
                (self.folder / name).unlink(missing_ok=True)

        self._remove_drafts(files)
        contents = {self.path.name: _to_bytes(kept | _hash_contents(files))}
        for name in self._in_writing_order(files):
            contents[name] = files[name]
        write_files(self.folder, contents, clear=remove_old)

    def is_whole(self) -> bool:
        """Whether the last file is as we wrote it. If not, the record may be of some earlier thing in this folder."""
        if self.last_file is None:
            return False
        return _hash_file(self.folder / self.last_file) in _read(self.path).get(self.last_file, ())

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
        old = self._unchanged()
        for name in self._only_ours(old) - set(names):
            (self.folder / name).unlink()
        self._remove_drafts()
        kept = {name: hashes for name, hashes in old.items() if name in names}
        if kept:
            write_files(self.folder, {self.path.name: _to_bytes(kept)})
        else:
            self.path.unlink(missing_ok=True)

    def _check_changes(self, files: Mapping[str, bytes]) -> None:
        """To write a file again with the same content loses nothing, whoever wrote it."""
        self.check(name for name, content in files.items() if _hash_file(self.folder / name) != _digest(content))

    def _unchanged(self) -> Hashes:
        """The listed files that are still as we wrote them, each with its one hash."""
        unchanged = {}
        for name, hashes in _read(self.path).items():
            found = _hash_file(self.folder / name)
            if found is not None and found in hashes:
                unchanged[name] = {found}
        return unchanged

    def _only_ours(self, files: Hashes) -> set[str]:
        """Those that no other ledger of the folder lists with the same content."""
        others = self._other_ledgers()
        return {name for name, hashes in files.items() if hashes.isdisjoint(others.get(name, ()))}

    def _other_ledgers(self) -> Hashes:
        paths = [path for path in self.folder.glob(f".*{SUFFIX}") if path != self.path]
        return _merged(*map(_read, paths))

    def _in_writing_order(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=lambda name: name == self.last_file)

    def _remove_drafts(self, more_names: Iterable[str] = ()) -> None:
        """Of writes that a kill cut short. The ledger's draft is written first, so it names the others."""
        names = [*_read(self.path), *more_names]
        for draft in _drafts(self.path):
            names.extend(_read(draft))
        for name in [*names, self.path.name]:
            for draft in _drafts(self.folder / name):
                draft.unlink(missing_ok=True)


def save_file(path: object, content: bytes) -> Path:
    """Write one file that the user named."""
    file = as_path("path", path)
    require_writable(file.parent)
    if file.is_dir():
        raise InputError(f"{file} is a folder; give the name of a file")
    ledger = Ledger(file.parent, f"saved.{file.name}")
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
    listing = ", ".join(names[:_NAMES_LISTED])
    if len(names) > _NAMES_LISTED:
        listing += f" and {len(names) - _NAMES_LISTED} more"
    it = "it" if len(names) == 1 else "them"
    return InputError(
        f"{listing} in {folder} would be overwritten, but Headwise did not write {it}, has no record of {it}, "
        f"or you have since changed {it}; move {it}, or write somewhere else"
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


def _hash_file(path: Path) -> str | None:
    """None for what we cannot have written: nothing, a folder, a link or an unreadable file."""
    if path.is_file() and not path.is_symlink():
        with suppress(PermissionError), path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _hash_contents(files: Mapping[str, bytes]) -> Hashes:
    return {name: {_digest(content)} for name, content in files.items()}


def _drafts(path: Path) -> list[Path]:
    pattern = rf"\.{re.escape(path.name)}\.\d+\.tmp"
    return [draft for draft in path.parent.glob(".*.tmp") if re.fullmatch(pattern, draft.name)]
