"""A local folder as a store."""

import contextlib
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from runner.outcome import RunError
from runner.store.base import ABSENT, Conflict, Entry, MissingFolder, Page, Stored, Unavailable
from runner.store.location import Location

_OWN_FILES = ".dbt-runner-"
_GIT_IGNORE = ".gitignore"
# By this the image's build knows the folder, under any name.
_MARK = f"{_OWN_FILES}folder"


class LocalFolder:
    write_interval = 0.0

    def __init__(self, location: Location) -> None:
        self.location = location
        self._root = Path(location.path)

    def read(self, name: str) -> Stored | None:
        with self._reporting("read", name):
            try:
                with (self._root / name).open("rb") as file:
                    return Stored(file.read(), _generation(os.fstat(file.fileno())))
            except FileNotFoundError:
                return None

    def write(self, name: str, data: bytes, if_generation: str | None) -> str:
        import filelock

        path = self._root / name
        draft = _beside(path)
        with self._reporting("write", name):
            self._create_root()
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_bytes(data)
                # Inodes are reused and file times are coarse; a precise time keeps generations apart.
                os.utime(draft, ns=(time.time_ns(),) * 2)
                with filelock.FileLock(self._root / f"{_OWN_FILES}mutex", timeout=5):
                    if if_generation not in (None, _generation_of(path)):
                        raise Conflict(name)
                    draft.replace(path)
                    return _generation_of(path)
            finally:
                draft.unlink(missing_ok=True)

    def _create_root(self) -> None:
        """A folder that is there already may hold files that git should keep, so only a new one ignores itself."""
        with contextlib.suppress(FileExistsError):
            self._root.mkdir(parents=True)
            (self._root / _GIT_IGNORE).write_text("*\n")
        (self._root / _MARK).open("a").close()

    def delete(self, name: str, if_generation: str) -> None:
        path = self._root / name
        with self._reporting("delete", name), contextlib.suppress(FileNotFoundError):
            seen = path.stat()
            if _generation(seen) != if_generation:
                raise Conflict(name)
            # Whoever drops a trigger takes no lock. Moving it aside shows which file is really being deleted.
            aside = path.rename(_beside(path))
            moved = aside.stat()
            if (moved.st_ino, moved.st_mtime_ns) != (seen.st_ino, seen.st_mtime_ns):
                aside.replace(path)
                raise Conflict(name)
            aside.unlink()

    def page(self, prefix: str, token: str | None, size: int, recursive: bool) -> Page:
        """One page holds every name when there may be many, since each page would scan the folder again."""
        with self._reporting("list", prefix):
            if not self._root.is_dir():
                raise MissingFolder(f"The folder {self._root} does not exist. Create it, or correct the setting.")
            names = sorted(self._walk(prefix[: prefix.rfind("/") + 1], prefix, recursive))
            entries = []
            for name in names if size >= 1000 else names[:size]:
                with contextlib.suppress(FileNotFoundError):
                    found = (self._root / name).stat()
                    entries.append(Entry(name, _generation(found), found.st_size))
            return Page(entries)

    def _walk(self, folder: str, prefix: str, recursive: bool) -> Iterator[str]:
        with contextlib.suppress(FileNotFoundError), os.scandir(self._root / folder) as items:
            for item in items:
                name = folder + item.name
                if not name.startswith(prefix) or item.name.startswith(_OWN_FILES) or name == _GIT_IGNORE:
                    continue
                if item.is_file():
                    yield name
                elif recursive and item.is_dir(follow_symlinks=False):
                    yield from self._walk(name + "/", prefix, recursive)

    @contextlib.contextmanager
    def _reporting(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Windows refuses to replace a file for as long as a reader has it open.
            passing = isinstance(error, TimeoutError) or getattr(error, "winerror", None) in (5, 32)
            raise (Unavailable if passing else RunError)(
                f"Could not {verb} {self._root / name}: {error.strerror or error}."
            ) from error


def _beside(path: Path) -> Path:
    return path.with_name(f"{_OWN_FILES}{uuid.uuid4().hex}")


def _generation(found: os.stat_result) -> str:
    # The change time tells apart two copies of a file that kept its modification time (cp -p).
    return f"{found.st_ino}-{found.st_mtime_ns}-{found.st_ctime_ns}-{found.st_size}"


def _generation_of(path: Path) -> str:
    try:
        return _generation(path.stat())
    except FileNotFoundError:
        return ABSENT
