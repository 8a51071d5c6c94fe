"""Where `init` puts the build's files. At the root they would affect everything else that the repository builds."""

import os
import re
from dataclasses import astuple, dataclass
from pathlib import Path

from runner.cli.init.repository import NOT_OWN_CODE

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


@dataclass(frozen=True)
class Layout:
    dockerfile: str = "Dockerfile"
    cloudbuild: str = "cloudbuild.yaml"
    dockerignore: str = ".dockerignore"
    gcloudignore: str = ".gcloudignore"

    @property
    def places(self) -> dict[str, str]:
        """By each file's usual name."""
        return dict(zip(astuple(Layout()), astuple(self), strict=True))


def layout_for(root: Path) -> Layout:
    ours = {name for name in _SIGNS if _is_ours(root / name, name)}
    if not _has_other_builds(root, ours):
        return Layout()
    # These two stay where an earlier init put them, since a build trigger may name them.
    dockerfile, cloudbuild = (name if name in ours else f"cloudrun/{name}" for name in astuple(Layout())[:2])
    return Layout(dockerfile, cloudbuild, f"{dockerfile}.dockerignore", "cloudrun/.gcloudignore")


def _is_ours(path: Path, usual_name: str) -> bool:
    return path.is_file() and _SIGNS[usual_name] in path.read_bytes()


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
