"""A parsed project, as planning sees it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from runner.project.node import Compiled, Repeat


@dataclass(frozen=True)
class Node:
    name: str
    parents: Sequence[str]
    # dbt skips a file with no code in it.
    is_empty: bool = False
    # A plugin has put it there, for another project's model.
    is_external: bool = False
    is_ephemeral: bool = False
    is_python: bool = False
    is_batched: bool = False
    # It is incremental or a snapshot.
    keeps_history: bool = False
    has_freshness: bool = False
    # It is incremental, and neither merges by a key nor overwrites partitions.
    only_appends: bool = False
    # Whether this run would rebuild it from nothing if the selection named it, and if it did not.
    refreshes_if_named: bool = False
    refreshes_anyway: bool = False


@dataclass(frozen=True)
class Term:
    text: str
    method: str
    value: str
    brings_tests: bool
    # dbt's own object, for `Project` to resolve.
    spec: object


@dataclass(frozen=True)
class Group:
    operator: Literal["union", "intersection", "difference"]
    parts: Sequence["Term | Group"]
    spec: object


Expression = Term | Group


class Comparison(Protocol):
    """What answers the `state:` and `source_status:` terms."""

    warnings: list[str]
    can_stamp: bool
    # What each term has matched.
    matched: dict[str, list[str]]

    def answer(self, method: str, value: str, with_children: bool) -> set[str] | None:
        """None leaves the term to dbt. Raises ValueError for one that has no answer."""

    def recorded_and_changed(self) -> tuple[set[str], set[str]]: ...

    def asked_about(self) -> set[str]:
        """Those of the changed nodes that have changed in a way that a term has asked about."""

    def failed(self) -> set[str]:
        """Those of the recorded tables whose last build has failed a test."""


class Project(Protocol):
    nodes: Mapping[str, Node]
    hooks: list[str]
    disabled_names: Collection[str]
    methods: Collection[str]
    selectors: Collection[str]
    default_selector: str | None
    # The kinds that this run builds, and those that `dbt build` can.
    resource_types: Collection[str]
    buildable_types: Collection[str]
    # The run has --empty or --sample.
    is_sampled: bool

    def repeat_of(self, unique_id: str, compiled: Compiled | None = None) -> Repeat:
        """By what it was compiled to, or else by a rehearsal of an ordinary run."""

    def is_trimmed(self, unique_id: str) -> bool:
        """One of the project's hooks deletes rows of its table."""

    def answer_states_with(self, comparison: Comparison) -> None: ...

    def parse(self, terms: Sequence[str]) -> Expression:
        """Raises ValueError for what dbt cannot read."""

    def selector(self, name: str) -> Expression: ...

    def matches(self, term: Term) -> set[str]:
        """What the term names, before its graph operators and tests. Raises ValueError as `parse` does."""

    def resolve(self, expression: Expression, buildable: bool) -> set[str]:
        """dbt's own answer. With `buildable`, that mode replaces dbt's default for bringing tests along."""

    def known_values(self, method: str) -> Collection[str]: ...
