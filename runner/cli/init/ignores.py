"""Keeps secrets out of the upload, the image and a commit, whatever ignore files the repository has already."""

from pathlib import Path

from pathspec import GitIgnoreSpec

from runner.cli.init.repository import Repository, git_output, projects_below
from runner.cli.init.template import GIT_IGNORE, WORKFLOW, Files, Layout
from runner.outcome import Refused
from runner.phrases import some
from runner.project.fingerprint import PACKAGE_FILES, source_files, source_folders

_SOURCE_PATHS = {"model": "models", "seed": "seeds", "snapshot": "snapshots", "test": "tests", "macro": "macros"}
_LAST_SPARED = b"!**/runner/logs\n"
_PROJECT_FILES = ("dbt_project.yml", "selectors.yml", "catalogs.yml", "package-lock.yml", *PACKAGE_FILES)


def with_own_folders(files: Files, repository: Repository, layout: Layout) -> Files:
    """The patterns that keep a project's `logs` or `target` folder in the image, for source paths of other names."""
    root, projects = repository.root, projects_below(repository.root, nested=True)
    folders = {each.resolve() for project in projects for each in source_folders(project) if each != project}
    paths = sorted(each.relative_to(root).as_posix() for each in folders - {root} if each.is_relative_to(root))
    added = [
        f"!/{path}/**/{name}\n"
        for path in paths
        if f"!**/{Path(path).name}/**/logs".encode() not in files[layout.dockerignore]
        for name in ("logs", "target", "*env")
    ]
    # Before the patterns for credentials, which must have the last word.
    lines = _LAST_SPARED + "".join(added).encode()
    return files | {
        name: files[name].replace(_LAST_SPARED, lines) for name in (layout.dockerignore, layout.gcloudignore)
    }


def with_own_patterns(files: Files, repository: Repository, layout: Layout) -> Files:
    """Where init's ignore files stand in for the root's, they also keep out what those do."""
    if layout == Layout():
        return files
    root, ours = repository.root, _patterns(files[layout.dockerignore])
    needed = [*(name for name in files if name not in (layout.gcloudignore, WORKFLOW)), *_dbt_files(root)]
    carried = []
    for name in (".dockerignore", ".gcloudignore"):
        theirs = _patterns((root / name).read_bytes()) if (root / name).is_file() else []
        # What follows init's own patterns was written for this image. The rest was written for another.
        start = next((index for index, pattern in enumerate(theirs) if pattern == "**/.dbt-runner"), len(theirs))
        for index, pattern in enumerate(theirs):
            portable = _portable(pattern, is_anchored=name == ".dockerignore")
            if pattern not in ours and portable not in ours and (index > start or _is_harmless(portable, needed)):
                carried.append(portable)
    if not carried:
        return files
    lines = "\n".join(["\n# From the ignore files at the root", *dict.fromkeys(carried), ""]).encode()
    return files | {name: files[name] + lines for name in (layout.dockerignore, layout.gcloudignore)}


def refuse_gaps_in_git_ignore(root: Path, files: Files) -> None:
    if not (root / GIT_IGNORE).is_file():
        return
    theirs = _patterns((root / GIT_IGNORE).read_bytes())
    if missing := [pattern for pattern in _patterns(files[GIT_IGNORE]) if pattern not in theirs]:
        raise Refused(
            f"Your {GIT_IGNORE} could let Terraform's state into a commit. init changes no file of yours, so it has "
            "written nothing. Add these lines to it, and run init again:\n\n" + "\n".join(missing)
        )


def private_files_warning(root: Path, layout: Layout) -> str | None:
    uploaded = _untracked(root, f"--exclude-from={layout.gcloudignore}")
    if private := sorted(uploaded - _untracked(root, "--exclude-standard")):
        return (
            f"Git ignores these, but they would go into the upload and the image: {some(private, 10)}. "
            f"Add any that are private or large to {layout.gcloudignore} and {layout.dockerignore}."
        )
    return None


def _portable(pattern: str, is_anchored: bool) -> str:
    """In a form that Docker and gcloud read alike. Docker starts every pattern at the root, and gcloud only some."""
    sign, path = "!" * pattern.startswith("!"), pattern.removeprefix("!").removeprefix("./").rstrip("/")
    if path.startswith(("/", "**/")):
        return sign + path
    return sign + ("/" if is_anchored or "/" in path else "**/") + path


def _is_harmless(pattern: str, needed: list[str]) -> bool:
    try:
        return pattern[0] != "!" and not any(GitIgnoreSpec.from_lines([pattern]).match_files(needed))
    except ValueError:
        return False


def _dbt_files(root: Path) -> list[str]:
    """What dbt reads in each project, since any may be a local package, and where it would look for new files."""
    paths: list[Path] = []
    for project in projects_below(root, nested=True):
        paths += [project / name for name in _PROJECT_FILES]
        for kind, folder in _SOURCE_PATHS.items():
            paths += source_files(project, f"{kind}-paths")
            paths += [project / folder / f"new.{suffix}" for suffix in ("sql", "py", "yml", "yaml", "csv", "md")]
    return [path.resolve().relative_to(root).as_posix() for path in paths if path.resolve().is_relative_to(root)]


def _patterns(content: bytes) -> list[str]:
    lines = content.decode("utf-8-sig", errors="replace").splitlines()
    return [line.strip() for line in lines if line.strip() and not line.startswith("#")]


def _untracked(root: Path, exclusion: str) -> set[str]:
    listed = git_output(root, "ls-files", "-z", "--others", exclusion)
    return set(filter(None, listed.decode(errors="replace").split("\0")))
