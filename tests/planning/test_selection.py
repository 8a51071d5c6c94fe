"""Selections on tests/projects/shop, and the plan or refusal that is right for each."""

import pytest

from runner.outcome import Refused
from runner.project.plan import GOOD_STATUSES
from tests.rig.processes import Job, short
from tests.rig.shop import copy_shop
from tests.worker.in_process import build_on_empty_warehouse, plan_of, with_parsed

CUSTOMERS = "customers raw_customers stg_customers t:unique_stg_customers_id"
ORDERS = "eph_orders orders raw_orders stg_orders t:not_null_orders_id"
REVENUE = f"{CUSTOMERS} {ORDERS} revenue t:assert_revenue u:ut_revenue"
REPORT = (
    "history history_safe raw_customers report snap_customers stg_customers stg_feed "
    "t:not_null_stg_feed_id t:source_unique_raw_feed_id t:unique_stg_customers_id"
)
FEED = f"{REPORT} feed_mix feed_out raw_regions stg_regions"

PLANS = {
    "customers cust_y": f"{CUSTOMERS} cust_y",
    "tag:x,tag:y": ORDERS,
    "orders": ORDERS,
    "revenue": REVENUE,
    "@stg_feed": FEED,
    "2+revenue": REVENUE,
    "stg_feed+": FEED,
    "stg_orders": "raw_orders stg_orders",
    "path:models/marts/orders": "orders_extra",
    "source:raw.feed+": FEED,
    "rel_orders_products": "raw_orders raw_products stg_orders stg_products t:rel_orders_products",
    "ut_revenue": REVENUE,
    "exposure:dash": f"{REVENUE} exposure:dash",
    "dim.v1": "dim.v1 raw_regions stg_regions",
    "dup": "dup pkg.dup",
    "report": REPORT,
}

MORE_SELECTORS = """
  - name: one_branch_excludes
    definition:
      union:
        - intersection: [orders, {exclude: [raw_orders, stg_customers]}]
        - customers
  - name: without_tests
    definition: {method: fqn, value: customers, indirect_selection: empty}
  - name: stale
    definition: {union: [customers, custmers]}
"""


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    job = copy_shop(Job(tmp_path_factory.mktemp("shop")))
    return job.write({"selectors.yml": (job.project / "selectors.yml").read_text() + MORE_SELECTORS})


@pytest.fixture(scope="module")
def plan(shop):
    from dbt_common.events.contextvars import task_contextvars

    project = with_parsed(shop, lambda build: build.project)

    def plan(**env):
        with task_contextvars(project_root=str(shop.project)):
            return plan_of(shop, project, **env)

    return plan


def names(plan):
    return {short(node.unique_id) for node in plan.nodes}


def without(whole, part):
    return " ".join(sorted(set(whole.split()) - set(part.split())))


@pytest.mark.parametrize(("select", "expected"), PLANS.items())
def test_the_plan_is_right_and_builds_on_an_empty_warehouse(shop, select, expected):
    plan, ran = build_on_empty_warehouse(shop, f"warehouse-{list(PLANS).index(select)}", DBT_SELECT=select)
    assert names(plan) == set(expected.split())
    assert set(ran) == set(plan.parents)
    assert set(ran.values()) <= GOOD_STATUSES


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"DBT_SELECT": "revenue", "DBT_EXCLUDE": "stg_orders"}, without(REVENUE, "stg_orders t:assert_revenue")),
        ({"DBT_SELECT": "revenue", "DBT_EXCLUDE": "+orders"}, f"{CUSTOMERS} revenue u:ut_revenue"),
        (
            {"DBT_SELECT": "revenue", "DBT_EXCLUDE": "resource_type:test"},
            "customers eph_orders orders raw_customers raw_orders revenue stg_customers stg_orders u:ut_revenue",
        ),
        ({"DBT_SELECT": "report", "DBT_EXCLUDE": "resource_type:snapshot"}, without(REPORT, "snap_customers")),
        ({"DBT_SELECTOR": "nightly"}, CUSTOMERS),
        ({"DBT_SELECTOR": "nightly", "DBT_SELECT": ""}, CUSTOMERS),
        ({"DBT_SELECTOR": "nightly", "DBT_EXCLUDE": "raw_customers"}, without(CUSTOMERS, "raw_customers")),
        (
            {"DBT_SELECTOR": "x_no_tests"},
            "customers raw_customers stg_customers eph_orders orders raw_orders stg_orders",
        ),
        ({"DBT_SELECTOR": "cautious_orders"}, ORDERS),
        ({"DBT_SELECTOR": "one_branch_excludes"}, f"{CUSTOMERS} {without(ORDERS, 'raw_orders')}"),
        ({"DBT_SELECTOR": "without_tests"}, "customers raw_customers stg_customers"),
        *(({"DBT_SELECT": f"customers{gap}cust_y\r"}, PLANS["customers cust_y"]) for gap in ("\n", "\t", "  ")),
        (
            {"DBT_SELECT": "stg_orders", "DBT_RUNNER_UPSTREAM": "no"},
            "stg_orders t:rel_orders_products t:assert_revenue",
        ),
        ({"DBT_RUNNER_NODES": '["model.shop.orders", "model.pkg.dup"]'}, "orders pkg.dup"),
    ],
)
def test_exclusions_selectors_and_spacing(plan, env, expected):
    assert names(plan(**env)) == set(expected.split())


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"DBT_SELECT": "customers custmers"}, ["custmers matches nothing", "Did you mean customers"]),
        ({"DBT_SELECT": "off"}, ["off is disabled"]),
        ({"DBT_SELECT": "empty_model"}, ["nothing to build"]),
        ({"DBT_SELECT": "customers, cust_y"}, ["comma", "space"]),
        ({"DBT_SELECT": "customers,cust_y"}, ["comma", "space: customers cust_y"]),
        ({"DBT_SELECT": "+ customers"}, ["bare operator"]),
        ({"DBT_SELECT": "tags:x"}, ["Did you mean tag:?"]),
        ({"DBT_SELECT": " "}, ["blank"]),
        ({"DBT_SELECT": "+@customers"}, ["matches nothing"]),
        ({"DBT_SELECT": "@customers+"}, ["incompatible"]),
        ({"DBT_SELECT": "path:models/mart"}, ["Did you mean models/marts"]),
        ({"DBT_SELECT": "path:/models"}, ["cannot be resolved"]),
        ({"DBT_SELECT": "resource_type:modle"}, ["cannot be resolved"]),
        ({"DBT_SELECT": "source:raw.gate"}, ["nothing to build"]),
        ({"DBT_SELECT": "dup", "DBT_EXCLUDE": "dup"}, ["nothing to build"]),
        ({"DBT_SELECT": "orders", "DBT_SELECTOR": "nightly"}, ["both say what to build"]),
        ({"DBT_SELECTOR": "nigthly"}, ["Did you mean nightly"]),
        ({"DBT_SELECTOR": "stale"}, ["custmers matches nothing"]),
        ({"DBT_RUNNER_NODES": "model.shop.order"}, ["Did you mean model.shop.orders"]),
    ],
)
def test_refusals_name_the_setting_and_the_fix(plan, env, words):
    with pytest.raises(Refused) as refusal:
        plan(**env)
    for expected in [*env, *(value.strip() for value in env.values()), *words]:
        assert expected in str(refusal.value)


def test_what_is_probably_a_slip_but_may_be_meant_is_a_warning(plan):
    assert "custmers matches nothing" in plan(DBT_SELECT="orders", DBT_EXCLUDE="custmers").warnings[0]
    assert "A comma takes only what its terms share" in plan(DBT_SELECT="+customers,+cust_y").warnings[0]


def test_reasons_and_left_out_tests(plan):
    made = plan(DBT_SELECT="orders")
    assert {short(node.unique_id): node.reason for node in made.nodes} == {
        "raw_orders": "upstream",
        "stg_orders": "upstream",
        "eph_orders": "upstream",
        "orders": "selected",
        "t:not_null_orders_id": "test",
    }
    assert {short(entry["unique_id"]): entry["reason"] for entry in made.left_out} == {
        "t:assert_revenue": "it also needs revenue, outside this plan",
        "t:rel_orders_products": "it also needs stg_products, outside this plan",
    }


def test_a_default_selector_is_kept_under_an_exclusion(shop):
    def use(build):
        return names(plan_of(shop, build.project, DBT_EXCLUDE="raw_customers"))

    assert with_parsed(shop, use, SHOP_DEFAULT_SELECTOR="True") == set(CUSTOMERS.split()) - {"raw_customers"}


def test_resource_types_apply_while_planning(shop):
    def use(build):
        with pytest.raises(Refused, match="nothing to build among the resource types seed"):
            plan_of(shop, build.project, DBT_SELECT="customers")
        return names(plan_of(shop, build.project, DBT_SELECT="+customers"))

    assert with_parsed(shop, use, DBT_RESOURCE_TYPES="seed") == {"raw_customers"}


def test_a_unit_test_runs_without_its_model(shop):
    _, ran = build_on_empty_warehouse(
        shop, "unit", DBT_RUNNER_NODES="model.shop.orders_extra unit_test.shop.revenue.ut_revenue"
    )
    # It errs because its inputs are not there; dbt alone would not have run it at all.
    assert {short(node): status for node, status in ran.items()} == {"orders_extra": "success", "u:ut_revenue": "error"}
