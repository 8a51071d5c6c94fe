"""For each part of the record, a short history in which that part alone keeps a table right."""

from tests.twin.faults import HOOK, StatementFault
from tests.twin.project import EVENTS, LANDING, Node, Project, date_of
from tests.twin.verdict import Mismatch
from tests.twin.world import Request

_NEW_ORDER = "insert into raw.orders (id, amount, label) values (9, 9, 'new')"
_REPORT_FAILS, _HOOK_FAILS = StatementFault("error", "report"), StatementFault("error", "parent", HOOK)
SCRIPTS = {}


def _script(part, kind="table", source="orders", nodes=(), project=None, **parent):
    """Unless there are other `nodes`, the project is `parent`, and `report`, which reads it."""

    def made():
        usual = Node("parent", kind, [source], **parent), Node("report", "table", ["refunds", "parent"])
        return Project([Node(*fields) for fields in nodes] or usual, **project or {})

    def register(history):
        SCRIPTS[part] = lambda: (made(), history)
        return history

    return register


def _run(world, request=None, fault=None, ends="succeeded"):
    attempt = world.attempt(request or Request("report"), fault)
    if attempt.outcome != ends:
        raise Mismatch(f"The run ended {attempt.outcome}, and not {ends}:\n{attempt.transcript}")


@_script("statement", uses=["current_date"])
def _another_day(world):
    _run(world)
    world.change_zone()
    _run(world)


@_script("recipe", hooks=["update"])
def _edit_before_a_retry(world):
    _run(world, request := Request("report"), _REPORT_FAILS, ends="failed")
    world.project.nodes["parent"].hook_size += 1
    _run(world, request)


@_script("inputs")
def _new_source_row(world):
    _run(world)
    world.write_outside(_NEW_ORDER)
    _run(world)


@_script("own stamp")
def _outside_write(world):
    _run(world)
    world.write_outside("update marts.parent set amount = 0")
    _run(world)


@_script("fittings", description="About 1")
def _outside_description(world):
    _run(world)
    world.write_outside("comment on table marts.parent is 'outside'")
    _run(world)


@_script("dirty mark", kind="append", hooks=["seal"])
def _hook_fails(world):
    _run(world, request := Request("parent"), _HOOK_FAILS, ends="failed")
    _run(world, request)


@_script("request")
def _another_request_after_a_failure(world):
    _run(world, fault=_REPORT_FAILS, ends="failed")
    world.write_outside(_NEW_ORDER)
    _run(world)


@_script("passed tests", data_test=True)
def _bad_source_row(world):
    _run(world)
    world.write_outside("update raw.orders set amount = -99 where id = 1")
    _run(world, ends="failed")


@_script("trace: macros", uses=["computed_macro"])
@_script("trace: vars", uses=["unset_var"])
@_script("trace: variables", uses=["unset_env"])
def _what_has_changed(world):
    _run(world)
    world.project.settings |= {"rule": 2, "duty": 2, "EXTRA": 2}
    _run(world, Request("state:modified+"))


@_script("trace: the materialization", uses=["override"])
def _new_override(world):
    _run(world)
    world.project.settings["override"] = 2
    _run(world)


@_script("trace: statements", project={"loader": "hook"})
def _retry_loads_rows(world):
    # The supervisor lives on, so the record of `parent` is sure to be stored.
    _run(world, request := Request("parent report"), StatementFault("kill_dbt", "report"), ends="error")
    world.write_outside(_NEW_ORDER.replace("orders", "inbox"))
    _run(world, request)


@_script(
    "trace: values of the run",
    nodes=[("parent", "table", ["orders"], ["run_id"]), ("report", "table", ["parent"], ["same_run"])],
)
def _retry(world):
    _run(world, request := Request("report"), _REPORT_FAILS, ends="failed")
    _run(world, request)


@_script("receipt: triggers", kind="trigger_append")
def _upload_before_a_retry(world):
    world.upload()
    _run(world, request := Request("parent report", by="trigger"), _REPORT_FAILS, ends="failed")
    world.upload()
    _run(world, request)


def _retry_after(fault, ends):
    def history(world):
        _run(world, Request("parent"))
        _run(world, request := Request("parent"), fault, ends)
        _run(world, request)

    return history


_script("receipt: rows that landed", kind="at_least", hooks=["seal"])(
    _retry_after(StatementFault("kill", "parent", HOOK), "killed")
)
_script("receipt: rows that did not", kind="append", hooks=["stray"])(
    _retry_after(StatementFault("kill", "parent", 'insert into .*parent.* \\("id"'), "killed")
)
_script("receipt: job", kind="append", project={"adapter": "bigquery"})(
    _retry_after(StatementFault("kill", "parent", "merge into", after=True), "killed")
)


@_script("receipt: SQL", kind="keyed", hooks=["copy"])
def _edit_after_a_hook_failed(world):
    _run(world)
    world.write_outside(_NEW_ORDER)
    _run(world, request := Request("parent"), _HOOK_FAILS, ends="failed")
    world.project.nodes["parent"].constant += 1
    _run(world, request)


@_script("receipt: inputs", kind="keyed", hooks=["copy"])
def _new_row_after_a_hook_failed(world):
    _run(world)
    world.write_outside(_NEW_ORDER)
    _run(world, request := Request("parent"), _HOOK_FAILS, ends="failed")
    world.write_outside(_NEW_ORDER.replace("9", "10"))
    _run(world, request)


@_script("receipt: hooks", kind="moved", source=LANDING)
def _landing_table_is_left_full(world):
    _run(world, request := Request("parent"), _HOOK_FAILS, ends="failed")
    world.write_outside(_NEW_ORDER.replace("orders", LANDING))
    _run(world, request, ends="failed")


@_script("receipt: variables", kind="append", uses=["computed_env"])
def _same_key_for_another_load(world):
    _run(world, request := Request("parent", by="key"))
    world.project.settings["BONUS"] = 2
    _run(world, request, ends="failed")


@_script("batches: failed", kind="microbatch", source=EVENTS)
def _old_batch_fails(world):
    _run(world, fault=StatementFault("error", "parent", f">= '{date_of(2)}"), ends="failed")
    _run(world)


_DAILY = [("feed", "feed", [EVENTS]), ("parent", "microbatch", ["feed"]), ("report", "microbatch", ["parent"])]


@_script("batches: outage", nodes=_DAILY, project={"first_today": 2})
def _days_without_a_run(world):
    _run(world)
    world.pass_days(3)
    _run(world)


@_script("batches: skipped", nodes=_DAILY, project={"first_today": 2})
def _failure_upstream(world):
    _run(world)
    world.write_outside(f"update raw.{EVENTS} set amount = 7 where id = 1")
    _run(world, Request("feed report"), StatementFault("error", "feed"), ends="failed")
    world.pass_days(1)
    _run(world)


@_script("batches: paid late", nodes=_DAILY, project={"first_today": 2})
def _child_runs_before_its_parent(world):
    _run(world)
    world.pass_days(3)
    world.project.nodes["report"].constant += 1
    _run(world, Request("state:modified+"))
    _run(world)
