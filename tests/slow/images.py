"""Building the real Dockerfile with buildah, and running the result under podman."""

import json
import os
import shutil
import subprocess
import tarfile
import tempfile
import uuid
from pathlib import Path

from tests.rig.processes import OFFLINE, ROOT, Job, Run, clean_environment
from tests.slow.tools import tool

BASE = "localhost/dbt-runner-test-base:1"
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
PODMAN = ["podman", "--runtime", "runc", "--cgroup-manager", "cgroupfs"]
# Cloud Run's default size, with nothing writable but /tmp.
CONFINED = (
    "--rm --pull=never --network=host --read-only --read-only-tmpfs=false --tmpfs=/tmp "
    "--memory=512m --memory-swap=512m --ulimit=nofile=1024:1024 --ulimit=nproc=1024:1024"
)


def base_image() -> str:
    """A stand-in for the official slim Python image, so that no registry is needed. It is made once."""
    if subprocess.run([*PODMAN, "image", "exists", BASE]).returncode == 0:
        return BASE
    env = {name: value for name, value in OFFLINE.items() if "GCE" in name}
    env |= {"PATH": "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin", "PIP_CERT": CERTIFICATES}
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "base.tar")
        tool(
            "mmdebstrap",
            "--variant=minbase",
            "--include=python3,python3-venv,ca-certificates",
            # The official image has no documentation and no bytecode either.
            *(f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "info", "locale", "man")),
            '--customize-hook=find "$1/usr/lib" -name "*.pyc" -delete',
            "bookworm",
            archive,
        )
        tool(*PODMAN, "import", *(f"--change=ENV {k}={v}" for k, v in env.items()), archive, BASE)
    return BASE


def try_build(
    context: Path, tag: str, *, git_token: Path | None = None, file: str = "Dockerfile", **arguments: str
) -> subprocess.CompletedProcess[str]:
    options = "--pull-never --isolation=chroot --network=host --layers --force-rm --format=docker"
    command = ["buildah", "build", *options.split(), f"--volume={CERTIFICATES}:{CERTIFICATES}:ro"]
    command += [f"--build-arg={k}={v}" for k, v in {"BASE_IMAGE": base_image(), **arguments}.items()]
    if git_token:
        command.append(f"--secret=id=git_token,src={git_token}")
    return subprocess.run(
        [*command, f"--file={context / file}", f"--tag={tag}", context],
        env=clean_environment(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def tag_of(name: str) -> str:
    return f"localhost/dbt-runner-test:{name}"


def build(context: Path, name: str, *, git_token: Path | None = None, **arguments: str) -> str:
    """Build the context's Dockerfile with these build arguments, and give the image's tag."""
    tag = tag_of(name)
    done = try_build(context, tag, git_token=git_token, **arguments)
    assert done.returncode == 0, done.stdout
    return tag


def add_image_files(repository: Path, runner_source: str = "runner") -> Path:
    """Put all that the Dockerfile needs, and nothing else of this checkout, in another repository."""
    for name in ("Dockerfile", ".dockerignore"):
        shutil.copy(ROOT / name, repository)
    no_bytecode = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "cloudrun" / "image", repository / "cloudrun" / "image", ignore=no_bytecode)
    shutil.copytree(ROOT / "runner", repository / runner_source, ignore=no_bytecode)
    return repository


def inspect(image: str) -> dict:
    return json.loads(tool(*PODMAN, "image", "inspect", image))[0]


def python(image: str, code: str) -> str:
    return tool(*PODMAN, "run", *CONFINED.split(), "--entrypoint=python", image, "-c", code).strip()


def packages(image: str) -> dict[str, str]:
    code = "import importlib.metadata as m\nfor d in m.distributions(): print(d.name.lower(), d.version)"
    return dict(line.replace("_", "-").split() for line in python(image, code).splitlines())


def places_with(image: str, secrets: list[str]) -> list[str]:
    """The files of any layer, deleted later or not, and the image's own settings, that hold a secret."""
    found = []
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "image")
        tool(*PODMAN, "save", "--quiet", "--format=docker-dir", f"--output={saved}", image)
        manifest = json.loads((saved / "manifest.json").read_text())
        config, *layers = (
            saved / part["digest"].partition(":")[2] for part in [manifest["config"], *manifest["layers"]]
        )
        if any(secret in config.read_text() for secret in secrets):
            found.append("settings and history")
        for layer in layers:
            with tarfile.open(layer) as archive:
                for member in filter(tarfile.TarInfo.isfile, archive):
                    content = archive.extractfile(member).read()
                    if any(secret.encode() in content for secret in secrets):
                        found.append(member.name)
    return found


class Container(Run):
    """A run of an image with the job's environment, less the paths that only mean something outside it."""

    OUTSIDE = ("DBT_PROJECT_DIR", "DBT_DUCKDB_PATH", "DBT_RUNNER_STORE", "DBT_RUNNER_LOG_FORMAT")

    def __init__(
        self, job: Job, image: str, *args: str, mount: Path | None = None, entrypoint: str = "", **env: str | Path
    ):
        self.name = f"dbt-runner-test-{uuid.uuid4().hex[:8]}"
        inside = {name: value for name, value in job.env.items() if name not in self.OUTSIDE} | env
        options = [f"--name={self.name}", *(f"--env={name}={value}" for name, value in inside.items())]
        if key_file := inside.get("GOOGLE_APPLICATION_CREDENTIALS"):
            Path(key_file).chmod(0o644)
            options.append(f"--volume={key_file}:{key_file}:ro")
        if entrypoint:
            options.append(f"--entrypoint={entrypoint}")
        if mount:
            mount.chmod(0o777)
            options.append(f"--volume={mount}:/data")
        super().__init__([*PODMAN, "run", *CONFINED.split(), *options, image, *args], os.environ, job.folder)

    def signal(self, name: str) -> None:
        tool(*PODMAN, "kill", f"--signal={name}", self.name)

    def __enter__(self) -> "Container":
        return self

    def __exit__(self, *_: object) -> None:
        if self.process.poll() is None:
            tool(*PODMAN, "rm", "--force", "--time=0", self.name)
            self.process.wait()
