"""The names of the vars and variables that the store's jobs have been given, which no one job's settings show."""

from runner.records import Given
from runner.store import Store
from runner.store.base import Conflict
from runner.store.documents import load, save

_DOCUMENT = "given.json"


def add_given(store: Store, own: Given) -> Given:
    """Give those of all jobs. It writes only for a new name."""
    while True:
        found = load(store, _DOCUMENT, Given)
        known = found.body or Given()
        merged = Given(sorted({*known.vars, *own.vars}), sorted({*known.variables, *own.variables}))
        try:
            if merged != known:
                save(store, _DOCUMENT, merged, found.generation)
            return merged
        except Conflict:
            store.clock.check_stop()
