"""The files that `init` writes, and where: this project's own, adapted to another repository."""

import io
import json
import os
import re
import zipfile
from base64 import urlsafe_b64encode
from dataclasses import astuple, dataclass
from hashlib import sha256
from pathlib import Path

import yaml
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

import runner
from runner.cli.init.repository import NOT_OWN_CODE, Repository
from runner.outcome import Refused

# By their path, with forward slashes.
Files = dict[str, bytes]

RUNNER = "cloudrun/runner"
BASE = "cloudrun/init-base"
IMAGE = "cloudrun/image"
TERRAFORM = "cloudrun/terraform"
TFVARS = f"{TERRAFORM}/terraform.tfvars"
GIT_IGNORE = "cloudrun/.gitignore"
PROFILES = "cloudrun/profiles.yml"
# The two ways to check a pull request. The first is written to WORKFLOW.
GITHUB_CHECK = "cloudrun/ci/github.yml"
CLOUD_BUILD_CHECK = "cloudrun/ci/cloud-build.yaml"
WORKFLOW = ".github/workflows/dbt-pull-request.yml"

# Text that every version of each file has had.
_SIGNS = {
    "Dockerfile": b"image/steps.py",
    "cloudbuild.yaml": b"labels.dbt-runner",
    ".dockerignore": b"# .dockerignore and .gcloudignore hold the same patterns",
    ".gcloudignore": b"# .dockerignore and .gcloudignore hold the same patterns",
}
# The second line is for what Google builds from source, with no Dockerfile.
_BUILD_FILE = re.compile(
    r"(?i)(.+\.)?(docker|container)file(\..+)?|.*\.(docker|container|gcloud)ignore|cloudbuild.*\.(ya?ml|json)"
    r"|package\.json|go\.mod|pom\.xml|build\.gradle.*|gemfile|procfile|app\.yaml|main\.py"
)
_PACKAGE = Path(runner.__file__).parent
# pyproject.toml puts the same files in the wheel.
_SUFFIXES = {IMAGE: (".py", ".txt"), TERRAFORM: (".tf", ".tftpl", ".yaml", ".example")}
# The files outside those folders, which are the ones that users edit.
EDITED = (*_SIGNS, PROFILES, GIT_IGNORE, "cloudrun/job.yaml", GITHUB_CHECK, CLOUD_BUILD_CHECK)
_RELEASE = f"dbt_job_runner-{runner.__version__}"


@dataclass(frozen=True)
class Layout:
    """Where the build's files go. At the root they would affect everything else that the repository builds."""

    dockerfile: str = "Dockerfile"
    cloudbuild: str = "cloudbuild.yaml"
    dockerignore: str = ".dockerignore"
    gcloudignore: str = ".gcloudignore"

    @property
    def places(self) -> dict[str, str]:
        """By each file's usual name."""
        return dict(zip(astuple(Layout()), astuple(self), strict=True))


def layout_for(root: Path) -> Layout:
    ours = {name for name in _SIGNS if (root / name).is_file() and _SIGNS[name] in (root / name).read_bytes()}
    if not _has_other_builds(root, ours):
        return Layout()
    # These two stay where an earlier init put them, since a build trigger may name them.
    dockerfile = "Dockerfile" if "Dockerfile" in ours else "cloudrun/Dockerfile"
    cloudbuild = "cloudbuild.yaml" if "cloudbuild.yaml" in ours else "cloudrun/cloudbuild.yaml"
    return Layout(dockerfile, cloudbuild, f"{dockerfile}.dockerignore", "cloudrun/.gcloudignore")


def _has_other_builds(root: Path, ours: set[str]) -> bool:
    for parent, folders, files in os.walk(root):
        here = Path(parent)
        if "pyvenv.cfg" in files or here in (root / RUNNER, root / BASE):
            folders.clear()
            continue
        folders[:] = [name for name in folders if name not in (*NOT_OWN_CODE, ".git", ".terraform")]
        if any(_BUILD_FILE.fullmatch(name) and not (here == root and name in ours) for name in files):
            return True
    return False


def template_folder() -> Path:
    """In a wheel the files are inside the package, and in a checkout beside it."""
    for folder in (_PACKAGE / "template", _PACKAGE.parent):
        if (folder / IMAGE).is_dir():
            return folder
    raise Refused("This copy of dbt-runner is for an image and has no files to write. Run init from the package.")


def current_template() -> Files:
    source = template_folder()
    files = {name: read(source / name) for name in EDITED} | {f"{RUNNER}/{_RELEASE}-py3-none-any.whl": _wheel()}
    for name, suffixes in _SUFFIXES.items():
        files |= _folder(name, source / name, suffixes)
    return files


def adapt(template: Files, repository: Repository, layout: Layout, dbt_version: str | None) -> Files:
    files = dict(template)
    arguments = {"PROJECT_DIR": repository.project, "RUNNER_SOURCE": RUNNER, "DBT_VERSION": dbt_version}
    for argument, value in arguments.items():
        if value:
            word = value if re.fullmatch(r"[\w./-]+", value) else f'"{value}"'
            files["Dockerfile"] = _replace(files["Dockerfile"], rf"^ARG {argument}=.*", f"ARG {argument}={word}")
    # An earlier version's template lacks the checks.
    for name in files.keys() & {"cloudbuild.yaml", GITHUB_CHECK, CLOUD_BUILD_CHECK}:
        files[name] = _replace(files[name], "(?<=DOCKERFILE: ).*", layout.dockerfile)
    files[PROFILES] = _replace(files[PROFILES], r"^\w+:", f"{yaml_word(repository.profile)}:")
    places = layout.places | {GITHUB_CHECK: WORKFLOW}
    return {places.get(name, name): content for name, content in files.items()}


def older_dbt_version(template: Files, repository: Repository) -> str | None:
    """The newest dbt that the project's require-dbt-version allows, if it rules out the image's own."""
    required = repository.config.get("require-dbt-version") or []
    terms = ",".join(map(str, required) if isinstance(required, list) else [str(required)]).split(",")
    try:
        allowed = SpecifierSet(",".join(re.sub(r"^=?(?=\d)", "==", term.strip()) for term in terms))
    except InvalidSpecifier:
        return None
    locks = b"".join(content for name, content in template.items() if name.startswith(f"{IMAGE}/dbt-"))
    versions = sorted(map(Version, re.findall(r"(?m)^dbt-core==(1\.\d+\S*)", locks.decode())))
    newest = max((version for version in versions if version in allowed), default=None)
    return f"1.{newest.minor}" if newest and newest.minor != versions[-1].minor else None


def read(path: Path) -> bytes:
    """Git on Windows changes line ends, which makes no other file."""
    return path.read_bytes() if path.suffix == ".whl" else path.read_bytes().replace(b"\r\n", b"\n")


def yaml_word(name: str) -> str:
    is_plain = re.fullmatch(r"[A-Za-z_][\w-]*", name) and yaml.safe_load(name) == name
    return name if is_plain else json.dumps(name, ensure_ascii=False)


def _wheel() -> bytes:
    """This copy of the runner, without the template. It requires nothing, since the image installs from its locks."""
    info = f"{_RELEASE}.dist-info"
    files = _folder("runner", _PACKAGE) | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: dbt-job-runner\nVersion: {runner.__version__}\n".encode(),
        f"{info}/WHEEL": b"Wheel-Version: 1.0\nGenerator: dbt-runner\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    digests = {name: urlsafe_b64encode(sha256(content).digest()).rstrip(b"=") for name, content in files.items()}
    lines = [f"{name},sha256={digests[name].decode()},{len(files[name])}\n" for name in sorted(files)]
    files[f"{info}/RECORD"] = "".join([*lines, f"{info}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(wheel := io.BytesIO(), "w") as archive:
        for name in sorted(files):
            # With a bare entry's fixed date, and one system, the same code makes the same file.
            entry = zipfile.ZipInfo(name)
            entry.create_system, entry.external_attr = 3, 0o100644 << 16
            archive.writestr(entry, files[name], zipfile.ZIP_DEFLATED)
    return wheel.getvalue()


def _folder(name: str, source: Path, suffixes: tuple[str, ...] = ()) -> Files:
    paths = [path.relative_to(source) for path in sorted(source.rglob("*")) if path.is_file()]
    wanted = [path for path in paths if _is_shipped(path) and (not suffixes or path.suffix in suffixes)]
    return {f"{name}/{path.as_posix()}": read(source / path) for path in wanted}


def _is_shipped(path: Path) -> bool:
    return not any(name[0] == "." or name in ("__pycache__", "template", "tests") for name in path.parts)


def _replace(content: bytes, pattern: str, new: str) -> bytes:
    text, count = re.subn(pattern, lambda _: new, content.decode(), flags=re.MULTILINE)
    assert count, f"no line of the template matches {pattern}"
    return text.encode()
