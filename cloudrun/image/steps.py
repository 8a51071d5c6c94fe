"""The steps that build and check the image. In Python, not shell, so that a checkout with CRLF line ends works."""

import contextlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import parse_qsl

LOCKS = Path(__file__).parent
APP = Path("/app")
VENV = Path("/opt/venv")
RUNNER = Path("/opt/runner")
PYTHON_MODELS_LOCK = Path("/opt/python-models.txt")
GIT_TOKEN = Path("/run/secrets/git_token")

LAUNCHER = f"#!{VENV}/bin/python\nimport sys\n\nfrom runner.cli.main import main\n\nsys.exit(main())\n"
STORE_MARK = ".dbt-runner-folder"
SUMMARY_MARK = b"<!-- dbt-runner ci -->"
PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----(?:\\[rn]|\s)+[A-Za-z0-9+/]{40}")


def packages(dbt_version: str, adapter: str) -> None:
    versions = sorted(path.stem.removeprefix("dbt-") for path in LOCKS.glob("dbt-*.txt"))
    adapters = sorted(path.stem.removesuffix("-python") for path in LOCKS.glob("*-python.txt"))
    check_choice("DBT_VERSION", dbt_version, versions)
    check_choice("DBT_ADAPTER", adapter, adapters)
    install(*(LOCKS / f"{name}.txt" for name in ("common", f"dbt-{dbt_version}", adapter)))

    # The runner lives outside the environment, so that a change to it leaves this large layer alone.
    Path(sysconfig.get_path("purelib"), "runner.pth").write_text(f"{RUNNER}\n")
    launcher = VENV / "bin" / "dbt-runner"
    launcher.write_text(LAUNCHER)
    launcher.chmod(0o755)


def project(project_dir: str, profiles_dir: str, adapter: str, python_models: str) -> None:
    check_choice("PYTHON_MODELS", python_models, ["auto", "true", "false"])
    root = folder_with("dbt_project.yml", "PROJECT_DIR", project_dir)
    profiles = folder_with("profiles.yml", "PROFILES_DIR", profiles_dir)
    remove_own_output(APP)
    for path in files(APP):
        if PRIVATE_KEY.search(path.read_bytes()):
            sys.exit(
                f"{path.relative_to(APP)} holds a private key. "
                "Move it out of the repository, or add it to this image's .dockerignore and .gcloudignore."
            )

    unpack_wheel(RUNNER / "runner")
    compile_bytecode(RUNNER)
    prepare(root, profiles)
    # The job's user must read files that were private to their author.
    run("chmod", "-R", "a+rX", APP, RUNNER)

    wanted = prepared(root, "python_models") if python_models == "auto" else python_models == "true"
    PYTHON_MODELS_LOCK.write_text((LOCKS / f"{adapter}-python.txt").read_text() if wanted else "")


def remove_own_output(context: Path) -> None:
    """No ignore file can name a store or a check's summary, since the user does. Each is known by its mark."""
    stores = [mark.parent for mark in context.rglob(STORE_MARK)]
    own = [path for path in files(context) if path.read_bytes().startswith(SUMMARY_MARK)]
    for store in stores:
        # The ignore files have kept its records out, and any file but these two is the user's.
        own.append(store / STORE_MARK)
        own += [path for path in store.glob(".gitignore") if path.read_bytes().strip() == b"*"]
    for path in own:
        path.unlink()
    for folder in [*(path.parent for path in own), *(path for store in stores for path in store.rglob("*"))]:
        # It removes only folders that are empty.
        with contextlib.suppress(OSError):
            os.removedirs(folder)


def unpack_wheel(source: Path) -> None:
    """A checkout has the runner's source in this folder, and a repository that init set up has its wheel."""
    wheels = sorted(path.name for path in source.glob("*.whl"))
    if len(wheels) > 1:
        sys.exit(f"The folder RUNNER_SOURCE has several wheels: {', '.join(wheels)}. Delete the older ones.")
    if wheels:
        with zipfile.ZipFile(io.BytesIO((source / wheels[0]).read_bytes())) as wheel:
            shutil.rmtree(source)
            wheel.extractall(source.parent)
    if not (source / "__init__.py").is_file():
        sys.exit("The folder RUNNER_SOURCE has no wheel. Check that it is committed, or run dbt-runner init again.")


def python_models() -> None:
    if PYTHON_MODELS_LOCK.read_text():
        install(PYTHON_MODELS_LOCK)


def plan() -> None:
    """Runs in the finished image, which has none of the job's own variables."""
    from runner.cli.prepare import stand_ins
    from runner.project.fingerprint import scan

    root = Path(os.environ["DBT_PROJECT_DIR"])
    check_env_lines(root, Path(os.environ["DBT_PROFILES_DIR"]))
    if not prepared(root, "parsed"):
        print("The selection is not checked, since the project parses only with the job's own variables.")
        return
    code = scan(root, Path(os.environ["DBT_PROFILES_DIR"]))
    run("dbt-runner", "plan", env=stand_ins(code.required_env_names) | job_environment())


def check_env_lines(root: Path, profiles: Path) -> None:
    """A variable that chooses the tables, and is not on the image's record, would make every run a one-off run."""
    record = root / ".dbt-runner-prepared" / "image.env"
    # The build gives this step the job's own DBT_BIGQUERY_* variables.
    read = re.findall(r"""env_var\(\s*['"](?!DBT_BIGQUERY_)(\w+)""", (profiles / "profiles.yml").read_text("utf-8"))
    for name in sorted({"DBT_PROFILE", "DBT_ENGINE_PROFILE", *read} & os.environ.keys()) if record.exists() else ():
        if os.fsencode(f"{name}={os.environ[name]}") not in record.read_bytes().split(b"\0"):
            sys.exit(f"The Dockerfile sets {name} below the RUN line that writes image.env. Move that line to the end.")


def run_with_job_env(*arguments: str) -> None:
    """Runs in the finished image, for a caller that has the job's variables only as JOB_ENV."""
    os.execvpe("dbt-runner", ["dbt-runner", *arguments], job_environment())


def prepared(root: Path, fact: str) -> bool:
    return bool(json.loads((root / ".dbt-runner-prepared" / "prepared.json").read_text())[fact])


def prepare(root: Path, profiles: Path) -> None:
    token = GIT_TOKEN.read_text().strip() if GIT_TOKEN.exists() else ""
    # The job will not have these, and any DBT_* variable that differs costs it the parse cache.
    env = {name: value for name, value in job_environment().items() if name not in ("DBT_ADAPTER", "DBT_VERSION")}
    env |= {"DBT_PROJECT_DIR": str(root), "DBT_PROFILES_DIR": str(profiles)}
    if token:
        env |= dict.fromkeys(["DBT_ENV_SECRET_GIT_TOKEN", *sole_package_secret(root)], token)
    # dbt leaves clones in the temporary folder, with the token in their .git/config.
    with tempfile.TemporaryDirectory() as scratch:
        run("dbt-runner", "prepare", cwd=root, env=env | {"TMPDIR": scratch})
    if token:
        for path in files(APP):
            if token.encode() in path.read_bytes():
                sys.exit(f"{path.relative_to(APP)} holds the git token, which must not be in the image.")


def sole_package_secret(root: Path) -> list[str]:
    """The token's name, where the package files read just one secret. Of several, some are for other hosts."""
    paths = [path for path in (root / "packages.yml", root / "dependencies.yml") if path.is_file()]
    names = {name for path in paths for name in re.findall(r"DBT_ENV_SECRET\w*", path.read_text())}
    return list(names) if len(names) == 1 else []


def job_environment() -> dict[str, str]:
    # A blank build argument means unset.
    env = {name: value for name, value in os.environ.items() if value.strip()}
    try:
        given = dict(parse_qsl(env.pop("JOB_ENV", ""), keep_blank_values=True, strict_parsing=True))
    except ValueError:
        sys.exit("Build argument JOB_ENV must be written as a URL's query, such as REGION=north&DAYS=3.")
    if secret := next((name for name in given if name.startswith("DBT_ENV_SECRET")), None):
        sys.exit(f"Build argument JOB_ENV has {secret}, but a build's log shows its arguments. Leave secrets out.")
    return given | env


def check_choice(argument: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        sys.exit(f"Build argument {argument} is {value!r}. Set it to one of: {', '.join(choices)}.")


def folder_with(name: str, argument: str, value: str) -> Path:
    if not (APP / value / name).is_file():
        found = sorted(str(path.parent.relative_to(APP)) for path in APP.rglob(name))
        fix = f"Set it to one of: {', '.join(found)}." if found else "No folder of the build context has one."
        sys.exit(f"Build argument {argument} is {value!r}, which has no {name}. {fix}")
    return APP / value


def files(folder: Path) -> Iterator[Path]:
    return (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())


def install(*locks: Path) -> None:
    options = "--no-deps --require-hashes --no-compile --no-cache-dir --disable-pip-version-check --quiet"
    requirements = [f"--requirement={lock}" for lock in locks]
    run("/opt/installer/bin/pip", "--python", sys.executable, "install", *options.split(), *requirements)
    compile_bytecode(VENV / "lib")


def compile_bytecode(folder: Path) -> None:
    # Unchecked bytecode stays valid when a builder rewrites file times.
    options = "-q -j0 --invalidation-mode unchecked-hash"
    run(sys.executable, "-B", "-m", "compileall", *options.split(), folder)


def run(*command: str | Path, cwd: Path | None = None, env: dict[str, str] | None = None) -> None:
    if code := subprocess.run(command, cwd=cwd, env=env).returncode:
        sys.exit(code)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["packages", *arguments]:
            packages(*arguments)
        case ["project", *arguments]:
            project(*arguments)
        case ["python-models"]:
            python_models()
        case ["plan"]:
            plan()
        case ["run", *arguments]:
            run_with_job_env(*arguments)
        case _:
            sys.exit(f"Unknown step: {sys.argv[1:]}")
