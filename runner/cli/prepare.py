"""`dbt-runner prepare`: the work that an image can do once, so that no execution repeats it."""

import shutil
import zlib
from collections.abc import Iterable
from dataclasses import replace

import msgspec

from runner import settings
from runner.cli.console import Console
from runner.cli.inspection import Inspection
from runner.outcome import Ending, RunError
from runner.phrases import some
from runner.project import fingerprint
from runner.project.names import CACHE_FILE, PER_RUN_VARIABLES, PREPARED_FOLDER, SECRET_PREFIX
from runner.settings import Settings
from runner.settings.options import RawSettings
from runner.state.parse_cache import PREPARED_FACTS, Prepared, cache_key
from runner.state.request import setup_of

# Both pass as a name and as a number. A secret's must occur nowhere else, since it is masked wherever it does.
_STAND_IN = "1"
_SECRET_STAND_IN = "7305918264470935182"


def prepare(console: Console) -> None:
    # A build argument that was not given arrives blank.
    env = {name: value for name, value in console.raw.env.items() if value.strip() or not name.startswith("DBT_")}
    checked = settings.load_for_project(RawSettings(console.raw.flags, env))
    folder = checked.project_dir / PREPARED_FOLDER
    shutil.rmtree(folder, ignore_errors=True)
    try:
        folder.mkdir()
    except OSError as error:
        raise RunError(
            f"Could not make {folder}: {error.strerror}. Run prepare where the project is writable."
        ) from None
    (folder / ".gitignore").write_text("*\n")
    if any((checked.project_dir / name).is_file() for name in fingerprint.PACKAGE_FILES):
        before = fingerprint.scan(checked.project_dir, checked.profiles_dir)
        Inspection("deps", _with_stand_ins(checked, before.required_env_names), console).run()
    code = fingerprint.scan(checked.project_dir, checked.profiles_dir)
    inspection = Inspection("prepare", _with_stand_ins(checked, code.required_env_names), console)
    try:
        verdict = inspection.run()
    except Ending as failure:
        doubt = inspection.verdict and inspection.verdict.doubt
        job_may_differ = code.reads_settings or code.env_names - code.connection_env_names - env.keys()
        if not doubt or (doubt == "values" and not job_may_differ):
            raise
        console.say("Left the parse to the first run, since it fails without the job's own variables.", str(failure))
        verdict = None
    cache = inspection.cache if verdict else None
    if verdict and (not cache or console.mask.occurs_in(cache)):
        console.say(f"Kept no parse cache: {inspection.obstacle or 'it would hold the value of a secret'}.")
        cache = None
    if cache:
        (folder / CACHE_FILE).write_bytes(cache)

    # The variables of a target that the job does not use must not cost it the cache.
    keyed = _with_stand_ins(checked, code.required_env_names - code.connection_env_names)
    prepared = Prepared(
        fingerprint=code.fingerprint,
        key=cache_key(keyed, setup_of(keyed, code)),
        python_models=verdict.has_python_models if verdict else fingerprint.has_python_files(checked.project_dir),
        parsed=bool(verdict),
        cache_checksum=zlib.crc32(cache) if cache else None,
    )
    (folder / PREPARED_FACTS).write_bytes(msgspec.json.encode(prepared))
    console.say(f"Prepared {checked.project_dir}, fingerprint {code.fingerprint}.")
    if unset := sorted(code.required_env_names - set(env) - PER_RUN_VARIABLES):
        console.say(
            f"Not set here: {some(unset, 10)}. A job that sets one parses once more, and keeps that in its store."
        )


def stand_ins(names: Iterable[str]) -> dict[str, str]:
    """Values for the variables that only the job will have."""
    return {name: _SECRET_STAND_IN if name.startswith(SECRET_PREFIX) else _STAND_IN for name in names}


def _with_stand_ins(checked: Settings, names: Iterable[str]) -> Settings:
    return replace(checked, env={**stand_ins(names), **checked.env})
