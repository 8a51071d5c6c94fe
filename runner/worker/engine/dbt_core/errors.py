"""From the exception that ended dbt to a verdict whose message names the fix."""

import contextlib
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

import jinja2
import yaml
from dbt import plugins
from dbt.adapters.exceptions import FailedToConnectError
from dbt.cli.exceptions import DbtUsageException
from dbt.clients.yaml_helper import load_yaml_text
from dbt.config.profile import read_profile
from dbt.config.project import load_raw_project
from dbt.exceptions import DbtProfileError, UninstalledPackagesFoundError
from dbt.flags import get_flags
from dbt.parser.read_files import generate_dbt_ignore_spec
from dbt_common.clients.jinja import extract_toplevel_blocks, parse
from dbt_common.exceptions import DbtBaseException
from google.auth.exceptions import GoogleAuthError
from msgspec.structs import replace

from runner.outcome import Refused
from runner.project.fingerprint import source_files
from runner.protocol import Order, Verdict
from runner.worker.engine.dbt_core.events import tidy


def explain(error: BaseException, order: Order, is_parsed: bool, is_building: bool) -> Verdict:
    """A fault of the runner's own is raised again."""
    if isinstance(error, MemoryError):
        raise error
    if isinstance(error, Refused):
        return Verdict("refused", str(error))
    text = tidy(str(error)) or repr(error)
    chain = list(_causes(error))
    cannot_connect = any(isinstance(cause, GoogleAuthError | FailedToConnectError) for cause in chain)
    if is_building or cannot_connect or isinstance(error, OSError):
        return Verdict("error", f"dbt could not run: {text}")
    if is_parsed and not isinstance(error, DbtBaseException):
        raise error
    refusal = Verdict("refused", _refusal(error, re.sub(r"^\w+ Error\s+", "", text), order))
    return diagnose(refusal, chain, order) if order.command == "prepare" else refusal


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _refusal(error: BaseException, text: str, order: Order) -> str:
    project = f"DBT_PROJECT_DIR={order.project_dir!r}"
    if isinstance(error, DbtProfileError) and error.result_type == "invalid_target" and order.target:
        return f"DBT_TARGET={order.target!r} is not in the profile. {' '.join(text.split())}"
    if isinstance(error, UninstalledPackagesFoundError):
        return f"{project} lacks its dbt packages. Run `dbt deps` or `dbt-runner prepare` there."
    if isinstance(error, DbtUsageException):
        return f"dbt refused its arguments {order.build_args} or a DBT_* variable: {text}"
    if order.command == "deps":
        return f"The dbt packages of {project} could not be installed: {text}"
    return f"The project in {project} does not parse. Mend this: {text}"


# dbt raises one type for these and for the profile errors that any variable can cause.
_NOT_FOUND = ("does not have a target named", "Could not find adapter type", "Could not find profile named")


def diagnose(refusal: Verdict, chain: list[BaseException], order: Order) -> Verdict:
    """`chain` is the error and its causes. The verdict gets no `doubt` if no job could parse the project.

    It is `values` if other values of the project's variables could help, and `environment` if the profile, a
    plugin or a variable that the project does not name outright could.
    """
    error = chain[0]
    if any(isinstance(cause, jinja2.TemplateSyntaxError | yaml.YAMLError) for cause in chain):
        return refusal
    if any(text in str(error) for text in _NOT_FOUND) and not _is_computed(order):
        return refusal
    if hidden := _syntax_error(Path(order.project_dir)):
        return replace(refusal, message=hidden)
    modules = {frame.f_globals.get("__name__") for e in chain for frame, _ in traceback.walk_tb(e.__traceback__)}
    in_profile_or_plugin = modules & {"dbt.config.profile", "dbt.plugins.manager"}
    has_plugin = plugins.PLUGIN_MANAGER and plugins.PLUGIN_MANAGER.hooks
    lacking = in_profile_or_plugin or has_plugin or "Env var required but not provided" in str(error)
    return replace(refusal, doubt="environment" if lacking else "values")


def _is_computed(order: Order) -> bool:
    """Whether a variable chooses the profile, its target or that target's adapter."""
    # The profile may be missing, or of any shape.
    with contextlib.suppress(LookupError, TypeError, AttributeError):
        name = load_raw_project(order.project_dir)["profile"]
        if "{" in name:
            return True
        profile = read_profile(get_flags().PROFILES_DIR)[name]
        target = order.target or profile.get("target", "default")
        return "{" in target or "{" in profile["outputs"][target]["type"]
    return False


def _syntax_error(root: Path) -> str | None:
    """dbt stops at its first error, which may have come before it read the models and macros."""
    ignored = generate_dbt_ignore_spec(str(root))
    for key, check_sql in (("model-paths", parse), ("macro-paths", _parse_macros)):
        for path in source_files(root, key):
            check = {".sql": check_sql, ".yml": load_yaml_text, ".yaml": load_yaml_text}.get(path.suffix)
            name = path.relative_to(root) if path.is_relative_to(root) else path
            if check and path.is_file() and path.name[0] not in "#~" and not (ignored and ignored.match_file(name)):
                try:
                    check(path.read_text(errors="replace"))
                except DbtBaseException as error:
                    return f"{name} does not parse. Mend this: {error}"
    return None


def _parse_macros(text: str) -> None:
    """dbt reads nothing outside these blocks."""
    kinds = {"macro", "materialization", "test", "data_test"}
    for block in extract_toplevel_blocks(text, allowed_blocks=kinds, collect_raw_data=False):
        parse(block.full_block)
