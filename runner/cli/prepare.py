"""`dbt-runner prepare`: the work that an image can do once, so that no execution repeats it."""

import shutil
import zlib
from collections.abc import Iterable
from dataclasses import replace

import msgspec

from runner import settings
from runner.cli.console import say, side_log
from runner.cli.inspection import Inspection, Unparsed
from runner.outcome import RunError
from runner.phrases import some
from runner.project import fingerprint
from runner.project.names import CACHE_FILE, PER_RUN_VARIABLES, PREPARED_FOLDER, SECRET_PREFIX
from runner.protocol import Verdict
from runner.settings import Settings
from runner.settings.options import RawSettings
from runner.state.parse_cache import PREPARED_FACTS, Prepared, cache_key
from runner.state.request import setup_of

# Both pass as a name and as a number. A secret's must occur nowhere else, since it is masked wherever it does.
_STAND_IN = "1"
_SECRET_STAND_IN = "7305918264470935182"


def prepare(raw: RawSettings) -> None:
    # A build argument that was not given arrives blank.
    env = {name: value for name, value in raw.env.items() if value.strip() or not name.startswith("DBT_")}
    checked, log = settings.load_for_project(RawSettings(raw.flags, env)), side_log(raw)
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
        Inspection("deps", _with_stand_ins(checked, before.required_env_names), log).run()
    code = fingerprint.scan(checked.project_dir, checked.profiles_dir)
    inspection = Inspection("prepare", _with_stand_ins(checked, code.required_env_names), log)
    verdict = _parse(inspection, checked, code)
    cache = inspection.cache if verdict else None
    if verdict and (not cache or log.mask.occurs_in(cache)):
        say(f"Kept no parse cache: {inspection.obstacle or 'it would hold the value of a secret'}.")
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
    say(f"Prepared {checked.project_dir}, fingerprint {code.fingerprint}.")
    if unset := sorted(code.required_env_names - set(env) - PER_RUN_VARIABLES):
        say(f"Not set here: {some(unset, 10)}. A job that sets one parses once more, and keeps that in its store.")


def stand_ins(names: Iterable[str]) -> dict[str, str]:
    """Values for the variables that only the job will have."""
    return {name: _SECRET_STAND_IN if name.startswith(SECRET_PREFIX) else _STAND_IN for name in names}


def _with_stand_ins(checked: Settings, names: Iterable[str]) -> Settings:
    return replace(checked, env={**stand_ins(names), **checked.env})


def _parse(inspection: Inspection, checked: Settings, code: fingerprint.Code) -> Verdict | None:
    """No verdict if the parse failed and the job's own may succeed."""
    try:
        return inspection.run()
    except Unparsed as failure:
        job_may_differ = code.reads_settings or code.env_names - code.connection_env_names - checked.env.keys()
        if failure.doubt == "values" and not job_may_differ:
            raise
        say(f"Left the parse to the first run, since it fails without the job's own variables.\n{failure}")
        return None
