"""Tells a parse that fails everywhere from one that may succeed with the job's own variables."""

import contextlib
import traceback
from pathlib import Path

import jinja2
import yaml
from dbt import plugins
from dbt.clients.yaml_helper import load_yaml_text
from dbt.config.profile import read_profile
from dbt.config.project import load_raw_project
from dbt.flags import get_flags
from dbt.parser.read_files import generate_dbt_ignore_spec
from dbt_common.clients.jinja import extract_toplevel_blocks, parse
from dbt_common.exceptions import DbtBaseException
from msgspec.structs import replace

from runner.fingerprint import source_files
from runner.protocol import Order, Verdict

# dbt raises one type for these and for the profile errors that any variable can cause.
_NOT_FOUND = ("does not have a target named", "Could not find adapter type", "Could not find profile named")


def diagnose(refusal: Verdict, chain: list[BaseException], order: Order) -> Verdict:
    """`chain` is the error and its causes. The verdict gets no `doubt` if no job could parse the project.

    It is `values` if other values of the project's variables could help, and `surroundings` if the profile, a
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
    return replace(refusal, doubt="surroundings" if lacking else "values")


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
