"""Gives dbt the parse cache that the supervisor chose, and saves a new one only after a full parse."""

import contextlib
import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dbt.parser.base
import dbt.parser.schema_generic_tests
import msgspec
from dbt.artifacts.resources import FileHash
from dbt.config.renderer import DbtProjectYamlRenderer
from dbt.flags import get_flags
from dbt.parser.analysis import AnalysisParser
from dbt.parser.manifest import ManifestLoader, extended_mashumaro_encoder
from dbt.parser.models import ModelParser
from dbt.parser.schemas import SchemaParser
from dbt.parser.singular_test import SingularTestParser
from dbt.parser.snapshots import SnapshotParser
from dbt.parser.sources import SourcePatcher
from dbt_common.clients.jinja import MacroFuzzEnvironment, NativeSandboxEnvironment, template_cache

from runner.project.names import CACHE_FILE
from runner.protocol import Parsed, WantCache
from runner.worker.channel import Channel
from runner.worker.engine.dbt_core.patches import overriding, patch, require
from runner.worker.engine.dbt_core.volatility import Watch, instrument


def manage_parse_cache(channel: Channel, scratch: Path, per_run_variables: list[str]) -> Watch:
    """The watch comes to know the files whose parse depends on the run."""
    read, load = (require(ManifestLoader, name) for name in ("read_manifest_for_partial_parse", "load"))
    offer: dict[str, Any] = {}
    # dbt renders dbt_project.yml before it asks for a cache.
    watch = Watch(per_run_variables)
    watching = watch_renders(watch)

    def read_offered(loader: Any) -> Any:
        if not offer:
            offer.update(msgspec.structs.asdict(channel.ask(WantCache())))
        object.__setattr__(get_flags(), "PARTIAL_PARSE_FILE_PATH", offer["path"] or str(scratch / "no-cache"))
        return read(loader)

    def load_with_or_without_cache(loader: Any) -> Any:
        projects = dict(loader.all_projects)
        try:
            return load(loader)
        except Exception:
            if loader.saved_manifest is None:
                raise
        # Only a full parse can tell whether the project or the cache is at fault.
        offer["path"] = None
        ManifestLoader.__init__(loader, loader.root_project, projects, loader.macro_hook)
        return load(loader)

    def load_and_save(loader: Any) -> Any:
        # Any later parse is for comparison, and starts from nothing.
        patch(ManifestLoader, "load", load)
        metadata = loader.manifest.metadata
        with watching, watch.within("a hook, seed or description"):
            manifest = load_with_or_without_cache(loader)
        manifest.metadata = metadata
        used, obstacle = loader.skip_parsing or loader.partially_parsing, None
        if not get_flags().PARTIAL_PARSE:
            obstacle = "partial parsing is turned off"
        elif not used and offer["keep"]:
            obstacle = _save(manifest, watch.places, scratch / CACHE_FILE)
        patch(ManifestLoader, "read_manifest_for_partial_parse", lambda _: None)
        channel.send(Parsed(used, obstacle))
        return manifest

    patch(ManifestLoader, "read_manifest_for_partial_parse", read_offered)
    patch(ManifestLoader, "write_manifest_for_partial_parse", lambda _: None)
    patch(ManifestLoader, "load", load_and_save)
    return watch


def _save(manifest: Any, volatile: set[str], path: Path) -> str | None:
    """Write the cache, or say why a cache of this project could not be trusted."""
    files = manifest.files
    if beyond_files := sorted(volatile - files.keys()):
        return f"{beyond_files[0]} depends on the time or the run, which a cache would freeze"
    manifest.files = files | {key: _as_if_edited(files[key]) for key in volatile}
    path.write_bytes(manifest.to_msgpack(extended_mashumaro_encoder))
    manifest.files = files
    return None


def _as_if_edited(file: Any) -> Any:
    """A record that no file on disk matches, so that dbt parses the file again at every run."""
    file = copy.deepcopy(file)
    file.checksum = FileHash.empty()
    # Of a YAML file dbt compares the time first, and then each entry.
    file.path.modification_time = 0.0
    for entries in getattr(file, "dfy", {}).values():
        for entry in entries if isinstance(entries, list) else ():
            if isinstance(entry, dict):
                entry["depends on the run"] = True
    return file


_PARSERS = (ModelParser, SnapshotParser, AnalysisParser, SingularTestParser, SchemaParser)


def watch_renders(watch: Watch) -> contextlib.ExitStack:
    """Closing the result gives dbt its own Jinja back. A place is a file's id wherever dbt can parse that again."""
    undo = contextlib.ExitStack()

    def replace(owner: Any, name: str, value: object) -> None:
        undo.callback(setattr, owner, name, patch(owner, name, value))

    def around(owner: Any, name: str, scope: Callable[..., contextlib.AbstractContextManager[None]]) -> None:
        original = getattr(owner, name)

        def scoped(*args: Any, **kwargs: Any) -> Any:
            with scope(*args, **kwargs):
                return original(*args, **kwargs)

        replace(owner, name, scoped)

    def watch_lookups(name: str) -> None:
        original = getattr(MacroFuzzEnvironment, name)

        def look_up(environment: Any, container: object, key: object) -> Any:
            watch.looking_up(container, key)
            return original(environment, container, key)

        replace(MacroFuzzEnvironment, name, look_up)

    call = MacroFuzzEnvironment.call

    def watched_call(environment: Any, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        with watch.calling(context, function, args, kwargs):
            return call(environment, context, function, *args, **kwargs)

    replace(MacroFuzzEnvironment, "call", watched_call)
    watch_lookups("getattr")
    watch_lookups("getitem")
    for environment in (NativeSandboxEnvironment, MacroFuzzEnvironment):
        replace(environment, "code_generator_class", _instrumenting(environment.code_generator_class))
    # Macros that were compiled for the watch cannot run without it.
    undo.callback(template_cache.clear)

    around(DbtProjectYamlRenderer, "render_value", lambda *_, **__: watch.within("dbt_project.yml"))
    for parser in _PARSERS:
        around(parser, "parse_file", lambda _, block, **__: watch.within(block.file.file_id))
    around(SourcePatcher, "parse_source_test", lambda _, target, *__, **___: watch.within(target.file_id))
    # These two render only to learn what the code calls.
    for module in (dbt.parser.base, dbt.parser.schema_generic_tests):
        around(module, "get_rendered", lambda *_, **__: watch.discarding())
    return undo


def _instrumenting(generator: Any) -> type:
    @overriding()
    class Instrumenting(generator):  # type: ignore[misc]
        def visit_Template(self, node: Any, frame: Any = None) -> None:
            super().visit_Template(instrument(node), frame)

    return Instrumenting
