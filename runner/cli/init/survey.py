"""What a deployment must know about the project, from a parse with the jobs' own profile."""

import json
import os
import re
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from runner.cli.console import Console
from runner.cli.init.jobs import Graph, Proposal, Proposer
from runner.cli.init.profile import Profile
from runner.cli.init.repository import Repository
from runner.cli.inspection import Inspection
from runner.phrases import some
from runner.project import fingerprint
from runner.project.names import PER_RUN_VARIABLES, SECRET_PREFIX
from runner.project.plan import Plan, Selection, display_name, reachable
from runner.settings import load_for_project
from runner.settings.options import RawSettings

# It passes as a name and as a small number, and shows which names depend on a value that init does not have.
STAND_IN = "9_0_7"
_SET_BY_THE_DEPLOYMENT = ("DBT_BIGQUERY_PROJECT", "DBT_BIGQUERY_DATASET", "DBT_LAKEHOUSE_", "CLOUD_RUN_")
_KIND_BY_VALUE = re.compile(r"\b(materialized|unique_key|incremental_strategy)\s*=[^,}]*var\s*\(")
_YAML = (".yml", ".yaml")
_KEY = re.compile(r"""(\w+)['"]?\s*:""")
_VAR = re.compile(r"""\bvar\(\s*['"](\w+)['"]\s*(\))?""")


@dataclass
class Survey:
    # What the project reads with no default. This much takes no parse.
    env: list[str]
    secrets: list[str]
    git_token: bool
    # Each as PROJECT.DATASET.
    written: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)
    external_files: set[str] = field(default_factory=set)
    taxonomies: set[str] = field(default_factory=set)
    proposal: Proposal = field(default_factory=Proposal)
    vars: set[str] = field(default_factory=set)


class _Needs(msgspec.Struct, frozen=True):
    macros: list[str] = []


class _Macro(msgspec.Struct):
    macro_sql: str
    depends_on: _Needs


class _Node(msgspec.Struct):
    resource_type: str
    package_name: str
    fqn: list[str]
    original_file_path: str
    database: str | None = None
    schema: str | None = None
    tags: list[str] = []
    config: dict[str, Any] = {}
    columns: dict[str, dict[str, Any]] = {}
    external: dict[str, Any] | None = None
    raw_code: str = ""
    depends_on: _Needs = _Needs()

    @property
    def is_stored(self) -> bool:
        if self.resource_type == "test":
            return bool(self.config.get("store_failures"))
        is_relation = self.resource_type in ("model", "seed", "snapshot", "function")
        return is_relation and self.config.get("materialized") != "ephemeral"


class _Manifest(msgspec.Struct):
    nodes: dict[str, _Node]
    sources: dict[str, _Node]
    unit_tests: dict[str, _Node]
    macros: dict[str, _Macro]
    selectors: dict[str, object]
    parent_map: dict[str, list[str]]
    child_map: dict[str, list[str]]
    disabled: dict[str, msgspec.Raw]
    # Since dbt 1.11.
    functions: dict[str, _Node] = {}

    def macros_called_by(self, name: str) -> list[str]:
        return self.macros[name].depends_on.macros


def survey_unparsed(repository: Repository) -> Survey:
    names = repository.code.required_env_names - PER_RUN_VARIABLES
    own = sorted(name for name in names if not name.startswith(_SET_BY_THE_DEPLOYMENT))
    secrets = [name for name in own if name.startswith(SECRET_PREFIX)]
    return Survey([name for name in own if name not in secrets], secrets, bool(_package_tokens(repository)))


def survey(repository: Repository, profile: Profile, console: Console) -> Survey:
    """Raises Refused if dbt cannot parse the project."""
    found = survey_unparsed(repository)
    if not any(any(fingerprint.source_files(repository.folder, f"{kind}-paths")) for kind in ("model", "seed")):
        return found
    project, dataset = profile.connection
    env = _environment(repository) | {"DBT_BIGQUERY_PROJECT": project, "DBT_BIGQUERY_DATASET": dataset}
    folders = {"project_dir": str(repository.folder), "profiles_dir": str(repository.root / "cloudrun")}
    # dbt needs those of a source or a config to parse. It needs none that only SQL reads.
    files = (path for path in fingerprint.source_files(repository.folder, "model-paths") if path.suffix in _YAML)
    in_yaml = "\n".join(_without_comments(path) for path in files)
    dbt_vars = json.dumps(dict.fromkeys(sorted(_required_vars(repository, in_yaml)), STAND_IN))
    raw = RawSettings(folders | {"vars": dbt_vars}, env, ("--no-version-check", "--no-send-anonymous-usage-stats"))
    planner = Inspection("init", load_for_project(raw), console)
    with closing(planner.worker):
        verdict = planner.ask(Selection())
        blind, draining, logged = set(verdict.blind_appends), set(verdict.draining), set(verdict.logged)
        manifest = msgspec.json.decode(planner.worker.take_file("target/manifest.json") or b"", type=_Manifest)
        # Another project's model, which a plugin has put here, has no file. It is read like a source.
        nodes = {name: node for name, node in (manifest.nodes | manifest.functions).items() if node.original_file_path}
        tables = {name for name, node in nodes.items() if node.is_stored and node.resource_type != "test"}
        incremental = {name for name in tables if nodes[name].config.get("materialized") == "incremental"}
        selectors, parents = sorted(manifest.selectors), manifest.parent_map
        graph = Graph(nodes | manifest.unit_tests, tables, blind, parents, selectors, draining, incremental, logged)
        found.proposal = Proposer(graph, lambda selection: planner.ask(selection).plan or Plan([])).propose()
    inputs = (manifest.sources | manifest.nodes).items()
    sources = [node for name, node in inputs if name not in nodes and manifest.child_map.get(name)]
    stored = [node for node in nodes.values() if node.is_stored]
    found.written = {f"{node.database}.{node.schema}" for node in stored}
    found.read = {f"{source.database}.{source.schema}" for source in sources} - found.written
    locations = (str((source.external or {}).get("location")) for source in sources)
    found.external_files = {location for location in locations if location.startswith("gs://")}
    columns = str([node.columns for node in [*stored, *sources]])
    found.taxonomies = set(re.findall(r"(projects/[^/\s]+/locations/[^/\s]+/taxonomies/\d+)/policyTags/", columns))
    own = [node for node in manifest.nodes.values() if node.package_name == repository.config.get("name")]
    found.proposal.notes.extend(_notes_on_values(manifest, repository.config.get("name")))
    called = reachable((name for node in own for name in node.depends_on.macros), manifest.macros_called_by)
    macros = (manifest.macros[name] for name in called if name.startswith(f"macro.{repository.config.get('name')}."))
    code = [in_yaml, *(node.raw_code for node in own), *(macro.macro_sql for macro in macros)]
    found.vars = _required_vars(repository, "\n".join(code))
    return found


def _without_comments(path: Path) -> str:
    return re.sub(r"(?m)^\s*#.*", "", path.read_text(errors="replace"))


def _notes_on_values(manifest: _Manifest, project: object) -> list[str]:
    """The jobs' vars and variables may give another project than the one that init has parsed."""
    own = tuple(f"{kind}.{project}." for kind in ("model", "seed", "snapshot"))
    disabled = manifest.disabled.keys() - manifest.nodes.keys()
    chosen = {name for name, node in manifest.nodes.items() if _KIND_BY_VALUE.search(node.raw_code)}
    notes = {
        "These are disabled here, so give them a job if its values enable them": disabled,
        "A var or variable chooses how these are built, so keep each in one job if that makes it append": chosen,
    }
    names = {
        note: sorted(display_name(each) for each in nodes if each.startswith(own)) for note, nodes in notes.items()
    }
    return [f"{note}: {some(each)}." for note, each in names.items() if each]


def _required_vars(repository: Repository, code: str) -> set[str]:
    uses = _VAR.findall(code)
    declared = repository.config.get("vars") or {}
    scoped = declared.get(repository.config.get("name")) or {}
    vars_file = repository.folder / "vars.yml"
    in_vars_file = _KEY.findall(vars_file.read_text(errors="replace")) if vars_file.is_file() else []
    # A name that has a default in one place is usually read elsewhere only after that test.
    optional = {name for name, closed in uses if not closed}
    return {name for name, _ in uses} - {*declared, *scoped, *in_vars_file, *optional}


def _environment(repository: Repository) -> dict[str, str]:
    code = repository.code
    # The jobs will have none of this shell's own settings, such as a developer's schema.
    env = {name: value for name, value in os.environ.items() if name not in code.env_names and name[:4] != "DBT_"}
    needed = [*code.required_env_names, *_package_tokens(repository)]
    return env | {name: os.environ.get(name, STAND_IN) for name in needed}


def _package_tokens(repository: Repository) -> list[str]:
    paths = filter(Path.is_file, (repository.folder / name for name in fingerprint.PACKAGE_FILES))
    return re.findall(rf"{SECRET_PREFIX}\w*", "".join(path.read_text(errors="replace") for path in paths))
