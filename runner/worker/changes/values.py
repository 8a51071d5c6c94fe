"""Which values reach each table, so that no job's build uses up what is new to another."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from runner.planning.one_off import vars_named
from runner.project.fingerprint import env_names_in
from runner.project.node import NodeSpec, Relation, key_of
from runner.project.plan import Step
from runner.project.reasons import Why
from runner.project.trace import STEPS, Use, values_among
from runner.records import Built, Uptake, Values, digest
from runner.sql import Name
from runner.warehouse.stamps import StampCache
from runner.worker.engine.base import Specs
from runner.worker.ledger import LedgerCache
from runner.worker.set_up import SetUp

_MOST_JOBS = 20


@dataclass(frozen=True)
class JobValues:
    """What this run is given, as far as it reaches a table. Jobs may share a table and each give it other values."""

    specs: Specs
    ledger: LedgerCache
    steps: Sequence[Step]
    # None for a command that runs no hook or step.
    set_up: Callable[[], SetUp] | None

    def uptake_of(self, built: Built) -> Uptake | None:
        """By its last build with this run's values."""
        return next((each for each in reversed(_uptakes(built)) if self.has(each.values)), None)

    def has(self, values: Values | None) -> bool:
        """A job with no steps reads what any other's have left, so its digest is the beginning of theirs."""
        return not values or values.digest.startswith(self._values(values.keys).digest)

    def _values(self, keys: frozenset[str]) -> Values:
        used = self.set_up().used_by_steps if self.set_up and STEPS in keys else None
        steps = "" if used is None else digest([[(s.name, s.args) for s in self.steps], self.specs.given(used)])
        return Values(keys, digest(self.specs.given(keys))[:8] + steps[:8])

    def noted_in(self, built: Built, node: NodeSpec, earlier: Built | None, stamps: StampCache) -> Built:
        assert self.set_up
        set_up, ledger, inputs = self.set_up(), self.ledger, built.inputs
        reads_any = node.is_opaque or node.never is Why.PYTHON
        loaded_by = set_up.values_behind(None if reads_any else inputs)
        # Steps come before the plan, so what they do to a source shows in its stamp.
        by_steps = loaded_by & {STEPS}
        if by_steps and not reads_any:
            by_steps &= set_up.values_behind(self._undeclared(inputs, stamps))
        if earlier and earlier.loaded_with and not loaded_by and earlier.inputs.keys() == inputs.keys():
            # This run lacks the step, or the value that a hook waits for.
            loaded_by = by_steps = earlier.loaded_with.keys & (earlier.values.keys if earlier.values else set())
        above = (ledger.table(key).built for key in inputs if ledger.has_table(key))
        inherited = (each.values.keys for each in above if each and each.values)
        keys = by_steps.union(loaded_by - {STEPS}, self._read_by(node, built), *inherited)
        others = [
            replace(each, inputs={key: each.inputs[key] for key in each.inputs.keys() - set_up.parameters})
            for each in (_uptakes(earlier) if earlier and _goes_on_from(earlier, built, node) else ())
            # One with no stamp was only begun.
            if each.stamp and (built.is_one_off or not self.has(each.values))
        ]
        return replace(
            built,
            values=self._values(keys) if keys else None,
            loaded_with=self._values(loaded_by) if loaded_by else None,
            others=tuple(others[-_MOST_JOBS:]),
        )

    def _read_by(self, node: NodeSpec, built: Built) -> set[str]:
        jinja = self.specs.jinja_in_yaml(node.unique_id)
        parsed = [*map(Use.VAR.key, vars_named(jinja)), *map(Use.VARIABLE.key, env_names_in(jinja.encode()))]
        traced = built.trace.keys if built.trace else ()
        return values_among([*traced, *parsed, *self.specs.untraced_variables(node.unique_id)])

    def _undeclared(self, inputs: Collection[str], stamps: StampCache) -> set[str]:
        """No term looks at their stamps."""
        if others := set(inputs) - self._own_tables - self._sources.keys():
            sources = (Relation(self._sources[key]) for key in inputs if key in self._sources)
            others -= {each.key for each in stamps.reach(sources).relations}
        return others

    @cached_property
    def _own_tables(self) -> set[str]:
        return set(map(key_of, self.specs.tables.values()))

    @cached_property
    def _sources(self) -> dict[str, Name]:
        return {key_of(name): name for name in self.specs.sources.values()}


def _uptakes(built: Built) -> list[Uptake]:
    """A backfill or a sample takes up nothing."""
    return [*built.others, *([] if built.is_one_off else [Uptake(built.values, built.inputs, built.stamp, built.at)])]


def _goes_on_from(earlier: Built, built: Built, node: NodeSpec) -> bool:
    """What other jobs have taken up still holds. A backfill or a sample must not use up new code."""
    is_emptied = built.is_anew and node.accumulates
    return not is_emptied and (not built.is_one_off or earlier.recipe.has_code_of(built.recipe))
