"""A digest of a dbt project's code, taken without dbt and equal on every machine."""

import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner import __version__

PACKAGE_FILES = ("packages.yml", "dependencies.yml")
_ROOT_FILES = ("dbt_project.yml", "selectors.yml", "catalogs.yml", "vars.yml", ".dbtignore")
_SOURCE_FOLDERS = {
    "model-paths": "models",
    "seed-paths": "seeds",
    "snapshot-paths": "snapshots",
    "test-paths": "tests",
    "macro-paths": "macros",
    "analysis-paths": "analyses",
    "function-paths": "functions",
}
_SOURCE_SUFFIXES = (".sql", ".py", ".yml", ".yaml", ".csv", ".md", ".js", ".j2", ".jinja", ".jinja2")
_GENERATED_FOLDERS = ("target", "logs", "dbt_packages", "node_modules", "venv", "__pycache__")
_PLACE_KEYS = ("target", "project", "database", "dataset", "schema", "path", "external_root")
# In YAML the quote may be doubled or escaped.
_ENV_VAR = re.compile(rb"""env_var\s*\(\s*(?:(default\s*=[^()]{0,200}?,\s*)?var\s*=\s*)?[\\'"]+(\w+)[\\'"]*\s*(\))?""")
_ENVIRON = re.compile(rb"""env(?:iron\s*\[|iron\.get\s*\(|(?<=getenv)\s*\()\s*['"](\w+)""")
# Each starts with its word, which keeps the search of a large seed quick.
_SETTINGS = (re.compile(rb"var(?<!\wvar)\s*\("), re.compile(rb"target(?<!\wtarget)\s*[.\[]"))


@dataclass(frozen=True)
class Code:
    fingerprint: str
    profile_digest: str = ""
    versions: str = ""
    # The variables that the project and its profile read by name, and those of them read with no default.
    env_names: frozenset[str] = frozenset()
    required_env_names: frozenset[str] = frozenset()
    # Read only by the profile, and with no default: either a target cannot load without one, or it never looks.
    connection_env_names: frozenset[str] = frozenset()
    # Whether the project may read a var or the target.
    reads_settings: bool = False


def scan(project_dir: Path, profiles_dir: Path) -> Code:
    from importlib import metadata

    total = hashlib.sha256()
    profile = (profiles_dir / "profiles.yml").read_bytes()
    profile_reads, reads, reads_settings = _env_reads(profile), set(), False
    for name, path in sorted(_project_files(project_dir)):
        # A checkout on Windows has the same code.
        content = path.read_bytes().replace(b"\r\n", b"\n")
        total.update(os.fsencode(name) + b"\0" + hashlib.sha256(content).digest())
        reads |= _env_reads(content)
        reads_settings = reads_settings or any(pattern.search(content) for pattern in _SETTINGS)
    elsewhere = {name for name, _ in reads} | {name for name, required in profile_reads if not required}
    reads |= profile_reads
    return Code(
        fingerprint=total.hexdigest()[:32],
        profile_digest=hashlib.sha256(profile).hexdigest(),
        versions=f"dbt {metadata.version('dbt-core')}, dbt-runner {__version__}",
        env_names=frozenset(name for name, _ in reads),
        required_env_names=frozenset(name for name, required in reads if required),
        connection_env_names=frozenset(name for name, _ in profile_reads) - elsewhere,
        reads_settings=reads_settings,
    )


def _env_reads(content: bytes) -> set[tuple[str, bool]]:
    """Each variable's name, and whether it is read with no default."""
    return {(name.decode(), bool(closed and not default)) for default, name, closed in _ENV_VAR.findall(content)}


def env_names_in(content: bytes) -> set[str]:
    return {name for name, _ in _env_reads(content)}


def env_names(root: Path) -> set[str]:
    """The variables that the project reads by name, without those that only its profile reads."""
    contents = (path.read_bytes() for _, path in _project_files(root))
    return {name for each in contents for name in (*env_names_in(each), *map(bytes.decode, _ENVIRON.findall(each)))}


def place_names(profiles_dir: Path) -> set[str]:
    """The variables by which a profile says where the tables go."""

    def below(entry: object) -> Iterator[str]:
        if isinstance(entry, list):
            entry = dict(enumerate(entry))
        for key, value in entry.items() if isinstance(entry, dict) else ():
            is_place = key in _PLACE_KEYS and isinstance(value, str)
            yield from env_names_in(value.encode()) if is_place else below(value)

    return set(below(_read_mapping(profiles_dir / "profiles.yml")))


def has_python_files(root: Path) -> bool:
    return any(name.endswith(".py") for name, _ in _project_files(root))


def source_folders(root: Path) -> list[Path]:
    config = _read_project_file(root)
    return [each for key, default in _SOURCE_FOLDERS.items() for each in _folders(root, config, key, default) if each]


def source_files(root: Path, key: str) -> Iterator[Path]:
    """The files under a setting such as `model-paths`, in the folders whose place is known."""
    for folder in filter(None, _folders(root, _read_project_file(root), key, _SOURCE_FOLDERS[key])):
        yield from _sources_in(folder, root, follow_links=False)


def _project_files(root: Path) -> Iterator[tuple[str, Path]]:
    yield from _own_files(root, "")
    for package in _installed_packages(root):
        yield from _own_files(package, f"{package.name}:")


def _installed_packages(root: Path) -> list[Path]:
    folder = _place(root, _read_project_file(root).get("packages-install-path", "dbt_packages"))
    if folder is None:
        return [file.parent for file in root.rglob("*/dbt_project.yml")]
    return [package for package in folder.iterdir() if package.is_dir()] if folder.is_dir() else []


def _own_files(root: Path, prefix: str) -> Iterator[tuple[str, Path]]:
    config = _read_project_file(root)
    found = {name: root / name for name in _ROOT_FILES}
    for key, default in _SOURCE_FOLDERS.items():
        for folder in _folders(root, config, key, default):
            # Where only dbt can say where a path leads, all of the project counts.
            for path in _sources_in(folder or root, root, follow_links=True):
                found[f"{Path(os.path.relpath(path.parent, root)).as_posix()}/{path.name}"] = path
    return ((prefix + name, path) for name, path in found.items() if path.is_file())


def _folders(root: Path, config: dict[str, Any], key: str, default: str) -> list[Path | None]:
    folders = [default] if config.get(key) is None else config[key]
    return [_place(root, folder) for folder in folders] if isinstance(folders, list) else [None]


def _place(root: Path, setting: object) -> Path | None:
    """Where a path of dbt_project.yml leads. None if that takes more than the environment to say."""
    if "{" not in str(setting):
        return root / str(setting)
    from jinja2 import StrictUndefined
    from jinja2.sandbox import SandboxedEnvironment

    def env_var(var: str, default: str | None = None) -> str:
        return os.environ[var] if default is None else os.environ.get(var, default)

    try:
        return root / SandboxedEnvironment(undefined=StrictUndefined).from_string(str(setting)).render(env_var=env_var)
    except Exception:
        return None


def _sources_in(folder: Path, root: Path, follow_links: bool) -> Iterator[Path]:
    """Real folders come first and each link's target is entered once, so links that form a loop come to an end."""
    tops, seen, real_root = [folder], set(), os.path.realpath(root)
    for top in tops:
        for parent, subfolders, files in os.walk(top):
            real = os.path.realpath(parent)
            if real in seen:
                subfolders.clear()
                continue
            seen.add(real)
            skipped = _GENERATED_FOLDERS if real == real_root else ()
            subfolders[:] = sorted(name for name in subfolders if name not in skipped and name[0] != ".")
            if follow_links:
                links = filter(Path.is_symlink, (Path(parent, name) for name in subfolders))
                tops += [link for link in links if not Path(real).is_relative_to(link.resolve())]
            sources = (name for name in files if name.lower().endswith(_SOURCE_SUFFIXES) and name[0] != ".")
            yield from (Path(parent, name) for name in sources)


def _read_project_file(root: Path) -> dict[str, Any]:
    return _read_mapping(root / "dbt_project.yml")


def _read_mapping(file: Path) -> dict[str, Any]:
    """Unrendered. It is for dbt to say what is wrong with a file that cannot be read."""
    import yaml

    try:
        # dbt's own loader, which allows tabs in more places than the one in Python.
        config = yaml.load(file.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    return config if isinstance(config, dict) else {}
