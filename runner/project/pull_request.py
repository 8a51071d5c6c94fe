"""A pull request's check: where it builds, and what it has found."""

import re

import msgspec

DATASET_PREFIX = "dbt_pr_"
# How long a pull request's tables last after they were built.
LIFETIME_SECONDS = 7 * 86400


class PullRequest(msgspec.Struct, frozen=True):
    id: str
    # A digest of production's store, since two deployments in one project can each have a pull request 7.
    deployment: str
    cleans: bool = False

    def dataset_for(self, *place: str) -> str:
        return f"{DATASET_PREFIX}{self.id}__" + "__".join(re.sub(r"\W", "_", part, flags=re.ASCII) for part in place)


class RowChanges(msgspec.Struct, frozen=True):
    key: list[str]
    added: int
    removed: int
    changed: int
    # Keys that stand in more than one row, on either side.
    repeated_keys: int


class TableChanges(msgspec.Struct, frozen=True, kw_only=True):
    """Counts and names of columns, and never a value from a row."""

    is_new: bool = False
    rows_before: int | None = None
    rows_after: int | None = None
    added_columns: list[str] = []
    removed_columns: list[str] = []
    # A name, production's type and the new one.
    retyped_columns: list[tuple[str, str, str]] = []
    rows: RowChanges | None = None
    # The warehouse refused to count or compare its rows.
    is_incomplete: bool = False
    # Of all that these figures depend on. Empty if an equal digest would not show that they still hold.
    inputs: str = ""


class Findings(msgspec.Struct, frozen=True, kw_only=True):
    # For each node that builds a table: why it is built.
    reasons: dict[str, str] = {}
    production_bytes: dict[str, int] = {}
    tables: dict[str, TableChanges] = {}
    # For some nodes that failed or warned: why, in a few words.
    causes: dict[str, str] = {}
    exposures: list[str] = []
    # By the name of a node or a hook: what of it was not run.
    skipped: dict[str, list[str]] = {}
    datasets: list[str] = []
    is_clean_up: bool = False
