"""On seeded random projects, a plan is closed under parents, holds nothing more, and is what runs."""

import functools
import random

import pytest

from runner.project.plan import GOOD_STATUSES
from tests.rig.processes import short
from tests.worker.in_process import build_on_empty_warehouse, plan_of, with_parsed

pytestmark = pytest.mark.thorough


def random_project(chance):
    parents, files = {}, {}
    for name in ("s0", "s1"):
        parents[name], files[f"seeds/{name}.csv"] = [], "id\n1\n"

    def reading(names):
        return " union all ".join(f"select id from {{{{ ref('{name}') }}}}" for name in names) or "select 1 as id"

    for number in range(16):
        name, inputs = f"m{number}", chance.sample(sorted(parents), chance.randint(0, 2))
        config = f"materialized='{chance.choice(['view', 'table', 'ephemeral'])}', tags=['g{number % 3}']"
        parents[name], files[f"models/{name}.sql"] = inputs, f"{{{{ config({config}) }}}} {reading(inputs)}"
    tests = {f"t:check{number}": chance.sample(sorted(parents), chance.randint(1, 2)) for number in range(10)}
    files |= {
        f"tests/{name[2:]}.sql": f"select * from ({reading(inputs)}) where id < 0" for name, inputs in tests.items()
    }
    return parents | tests, files


def closure(nodes, neighbours):
    more = nodes.union(*(neighbours(node) for node in nodes))
    return nodes if more == nodes else closure(more, neighbours)


def random_selection(chance, parents):
    """Its text, and the nodes that it names, worked out without dbt."""
    terms, named = [], set()
    for number in chance.sample(range(16), chance.randint(1, 2)):
        form = chance.choice(["{}", "{}", "+{}", "{}+", "@{}", "tag"])
        terms.append(f"tag:g{number % 3}" if form == "tag" else form.format(f"m{number}"))
        found = {f"m{other}" for other in range(number % 3, 16, 3)} if form == "tag" else {f"m{number}"}
        if form in ("{}+", "@{}"):
            found = closure(found, lambda node: {child for child in parents if node in parents[child]})
        named |= found
    return " ".join(terms), named


@pytest.mark.parametrize("seed", range(4))
def test_plans_are_closed_and_exactly_what_runs(job, seed):
    chance = random.Random(seed)
    parents, files = random_project(chance)
    job.new_project(files)
    selections = [random_selection(chance, parents) for _ in range(50)]

    plans = with_parsed(job, lambda build: [plan_of(job, build.project, DBT_SELECT=text) for text, _ in selections])
    for (text, named), plan in zip(selections, plans, strict=True):
        planned = {short(node.unique_id) for node in plan.nodes}
        needed = closure(named, lambda node: set(parents[node]))
        testable = {node for node in parents if node.startswith("t:") and needed.issuperset(parents[node])}
        assert all(planned.issuperset(parents[node]) for node in planned), text
        assert planned == needed | testable, text

    for number, (text, _) in enumerate(selections[:3]):
        excluded = " ".join(f"check{test}" for test in chance.sample(range(10), 3 * number))
        plan, ran = build_on_empty_warehouse(job, f"warehouse-{number}", DBT_SELECT=text, DBT_EXCLUDE=excluded)
        assert set(ran) == set(plan.parents), text
        assert set(ran.values()) <= GOOD_STATUSES, text


@pytest.mark.parametrize("seed", range(2))
def test_tests_come_along_as_dbt_would_bring_them(job, seed):
    chance = random.Random(seed)
    parents, files = random_project(chance)
    files["models/sources.yml"] = "sources: [{name: raw, tables: [{name: one}]}]"
    files["models/unit.yml"] = "unit_tests: [{name: unit, model: lone, given: [], expect: {rows: [{id: 1}]}}]"
    files["models/lone.sql"] = "{{ config(tags=['g0']) }} select 1 as id"
    files["tests/with_source.sql"] = "select 1 from {{ ref('m1') }}, {{ source('raw', 'one') }}"

    def compare(build):
        from dbt.graph.cli import parse_difference
        from dbt.graph.selector_spec import IndirectSelection

        def set_mode(spec, choose):
            spec.indirect_selection = choose()
            for part in getattr(spec, "components", ()):
                set_mode(part, choose)

        theirs, modes, sizes = build.task.get_node_selector(), list(IndirectSelection), set()
        for _ in range(100):
            terms = [random_selection(chance, parents)[0].replace(" ", chance.choice(" ,")) for _ in range(3)]
            spec = parse_difference(terms[:2], chance.choice([terms[2:], []]))
            for choices in [modes, *([mode] for mode in modes)]:
                set_mode(spec, functools.partial(chance.choice, choices))
                direct, lacking = build.project._selector.select_nodes(spec, warn_on_no_nodes=False)
                assert (direct, lacking) == theirs.select_nodes(spec, warn_on_no_nodes=False), terms
                sizes.add(len(lacking))
        return sizes

    assert len(with_parsed(job.new_project(files), compare)) > 2
