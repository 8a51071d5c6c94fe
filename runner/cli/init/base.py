"""The record of the template that the last init or upgrade wrote from, which the next upgrade merges from."""

import contextlib
import hashlib
import re
import subprocess
import zipfile
from pathlib import Path

from runner.cli.init.layout import BASE, IMAGE, RUNNER, TERRAFORM
from runner.cli.init.template import EDITED, Files, read, template_folder
from runner.outcome import Refused

_HASHES = "hashes.txt"
# Version 0.2 kept the whole template, and 0.1 nothing, so the package carries its record.
_BASE_0_2 = f"{BASE}.zip"
_BASE_0_1 = f"{BASE}-0.1"
_IN_OWN_FOLDER = re.compile(r"cloudrun(/\w[\w.+-]*)+")


def record(root: Path, template: Files) -> None:
    (root / BASE).mkdir(parents=True, exist_ok=True)
    # One copy serves both ignore files. Under its own name, a tool would take a copy for the real thing.
    for content, name in {template[name]: name for name in EDITED if name in template}.items():
        (root / BASE / f"{Path(name).name.lstrip('.')}.txt").write_bytes(content)
    lines = (f"{_hash(template[name])} {name}\n" for name in sorted(template))
    (root / BASE / _HASHES).write_bytes("".join(lines).encode())
    (root / _BASE_0_2).unlink(missing_ok=True)


def earlier_template(root: Path, current: Files) -> Files | None:
    """What the last init in this repository wrote from, if there was one. A file that is lost is empty."""
    path = next((path for path in (root / _BASE_0_2, root / BASE) if path.exists()), None)
    if not path and not (root / IMAGE / "steps.py").exists() and not (root / TERRAFORM / "job_settings.tf").exists():
        return None
    path = path or template_folder() / _BASE_0_1
    try:
        files = _look_up(path, root, current) if path.is_dir() else _unzip(path)
    except (zipfile.BadZipFile, FileNotFoundError, ValueError):
        files = {}
    # An upgrade deletes files by these names, so none may lead out of init's own folder.
    strays = [name for name in files if name not in EDITED and not _IN_OWN_FOLDER.fullmatch(name)]
    if strays or "Dockerfile" not in files or not all(files[name] for name in files.keys() & EDITED):
        raise Refused(f"{path} is damaged. Restore it from git, and run init again.")
    return files


def _look_up(folder: Path, root: Path, current: Files) -> Files:
    hashes = {name: digest for digest, name in map(str.split, (folder / _HASHES).read_text().splitlines())}
    paths = [*folder.iterdir(), *(root / name for name in hashes)]
    known = {_hash(each): each for each in [*current.values(), *(read(path) for path in paths if path.is_file())]}
    return {name: known[digest] if digest in known else _from_git(root, digest) for name, digest in hashes.items()}


def _from_git(root: Path, digest: str) -> bytes:
    """Git has an edited file's original if that was ever committed."""
    with contextlib.suppress(OSError):
        return subprocess.run(["git", "cat-file", "blob", digest], cwd=root, capture_output=True).stdout
    return b""


def _hash(content: bytes) -> str:
    """The name that git gives this content."""
    return hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False).hexdigest()


def _unzip(path: Path) -> Files:
    with zipfile.ZipFile(path) as archive:
        return {re.sub("^runner/", f"{RUNNER}/", name): archive.read(name) for name in archive.namelist()}
