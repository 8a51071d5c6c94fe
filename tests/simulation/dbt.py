"""A worker with the real protocol, `run_node`, ledger and claims. Only dbt itself is left out."""

import contextlib
from collections import deque
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace

from runner import protocol
from runner.project.graph import Node
from runner.project.node import Compiled, NodeSpec, Repeat, key_of
from runner.project.plan import Plan, PlannedNode
from runner.records import Recipe
from runner.reuse.currency import Action
from runner.worker.bookkeeper import Bookkeeper
from runner.worker.claims import Turns
from runner.worker.claims.gate import Needs
from runner.worker.engine.base import Execution
from runner.worker.ledger import LedgerCache
from runner.worker.node import run_node
from runner.worker.observe import Observer
from runner.worker.one_off import Shaped
from runner.worker.watch import Watch
from tests.simulation.scheduler import Process
from tests.simulation.warehouse import CHECK, HOOK, LOG, PARENTS, RAW, STAGE

OWNERS = {(node,): node for node in PARENTS if node.startswith("model.")}
LABELS = {key_of((node,)): node.split(".")[-1] for node in PARENTS}


def plan_for(names):
    named = [f"model.sim.{name}" for name in names]
    added = [PlannedNode(STAGE, "upstream", is_named=False), PlannedNode(CHECK, "test", [STAGE], is_named=False)]
    nodes = [PlannedNode(n, "selected", [p for p in PARENTS[n] if p != RAW], reads_triggers=n == LOG) for n in named]
    return Plan([*(added if any(node.parents for node in nodes) else []), *nodes], hooks=[HOOK], reads_triggers=True)


def spec_of(node, code, dbt_vars):
    parents, shape = PARENTS[node], {CHECK: "test", LOG: "incremental"}.get(node, "table")
    table, planned = (STAGE if node == CHECK else node,), [parent for parent in parents if parent != RAW]
    return NodeSpec(node, shape, table, [(parent,) for parent in parents], planned, f"{code} {dbt_vars}")


class Specs(dict):
    tables = {node: name for name, node in OWNERS.items()}  # noqa: RUF012
    target = ""

    def recipe(self, node, trace):
        return Recipe(self[node].setting, "", "", "", "", "", "")

    def definitions_of(self, node, keys):
        return {}

    def untraced_variables(self, node):
        return []

    def jinja_in_yaml(self, node):
        return ""


class AtOnce:
    """In place of a pool of real threads."""

    def submit(self, work):
        future = Future()
        future.set_result(work())
        return future


class News(contextlib.nullcontext):
    """In place of a condition. Only one simulated thread runs at a time, so it needs no lock."""

    def __init__(self, process):
        super().__init__()
        self._event = process.event()

    def notify_all(self):
        self._event.set()

    def wait(self, timeout):
        self._event.clear()
        self._event.wait(1e6)


class SimulatedDbt:
    """Its own process: it goes on while its supervisor is paused, and ignores an interrupt."""

    def __init__(self, cloud, run, settings):
        self.ticket = 0
        self._cloud = cloud
        self._run = run
        self._plan = plan_for(settings.selection.select or ["mart"])
        self._vars = str(settings.vars)
        self._process = Process(cloud.scheduler)
        self._inbox = deque()
        self._arrived = run.process.event()
        self._answered = self._process.event()
        self._line = Line(self)
        self._ledger = LedgerCache(self._line)
        self._observer = Observer(cloud.warehouse, self._ledger, OWNERS, (), [])
        self._observer.stamps._pool = AtOnce()
        self._turns = Turns(self._line, self._forget, News(self._process))

    def send(self, message):
        match message:
            case protocol.Order(build=order):
                self.order, self._hard_stop = order, order.hard_stop
                self._invocation = f"{self._run.execution.token}-{len(self._run.workers)}"
                self._cloud.check_order(self._run, order)
                self._run.workers.append(self)
                self._process.spawn(self._work)
            case protocol.Renewal():
                self._hard_stop = message.hard_stop
            case protocol.Others():
                self._turns.hear(message)
            case protocol.Answer():
                self._answer = message
                self._answered.set()

    def receive(self, timeout):
        if not self._inbox:
            self._arrived.clear()
            self._arrived.wait(timeout)
        return self._inbox.popleft() if self._inbox else None

    def give_file(self, name, data):
        return name

    def take_file(self, name):
        return None

    def interrupt(self):
        pass

    def kill(self, code=-9):
        if self._process.alive:
            self.tell(protocol.Exited(code))
            self._process.alive = False

    close = kill

    def tell(self, message):
        if self._process.alive:
            self._inbox.append(message)
            self._arrived.set()

    def ask(self, question):
        self._answered.clear()
        self.tell(question)
        self._answered.wait(1e6)
        self._check_lease()
        return self._answer.value

    def _check_lease(self):
        if self._run.process.now() >= self._hard_stop[0]:
            self.kill(protocol.LAPSED_EXIT_CODE)
            self._process.sleep(0)

    def _forget(self, keys):
        self._ledger.forget(keys)
        self._observer.stamps.forget_all() if keys is None else self._observer.stamps.forget_keys(keys)

    def _work(self):
        self._process.sleep(0.3)
        self.ask(protocol.Ready(self._invocation, {"project": "p", "location": "US"}))
        self._nodes = {node: spec_of(node, self._cloud.code_of(node), self._vars) for node in self._plan.parents}
        keys = [node.key for node in self._nodes.values()]
        self._ledger.fetch(keys)
        self._turns.claim({node.unique_id: self._needs(node) for node in self._plan.nodes}, LABELS)
        self._ledger.fetch(keys)
        self._ledger.expect_tests(node for node in self._nodes.values() if node.is_test)
        self.ask(protocol.Planned(self._plan, 1, {}))
        seen = self._build_all()
        self._turns.enter_hooks("on-run-end")
        self.tell(protocol.NodeStarted(HOOK))
        status = self._query(HOOK)
        self._turns.leave_hooks("on-run-end", status == "success")
        self.tell(protocol.NodeFinished(HOOK, {"status": status}))
        if status == "success" and len(seen) == len(self._plan.nodes):
            self._cloud.note_complete(min(seen), self.order)
        self.tell(protocol.Verdict())
        self.kill(0)

    def _needs(self, planned):
        node = self._nodes[planned.unique_id]
        reads = frozenset(map(key_of, node.declared))
        if node.is_test:
            return Needs(reads=reads, tests=reads)
        return Needs(frozenset([node.key]), reads, must_write=planned.is_named or not self._ledger.built(node))

    def _build_all(self):
        """Give, for each node that ended well, how many uploads its table had seen."""
        nodes = {node: Node(node, parents) for node, parents in PARENTS.items()}
        keeper = Bookkeeper(
            order=self.order,
            plan=self._plan,
            project=SimpleNamespace(
                nodes=nodes, repeat_of=lambda *_: Repeat.UNSAFE, is_trimmed=lambda _: False, is_sampled=False
            ),
            specs=Specs(self._nodes),
            ledger=self._ledger,
            observer=self._observer,
            turns=self._turns,
            watch=Watch(
                self.order, self._observer, self._turns, self._line, Shaped(self.order.override, self._observer, False)
            ),
            run_values=SimpleNamespace(reader_of=lambda *_: None),
            is_fed_triggers=lambda _: True,
            draining=SimpleNamespace(marking_at_end=lambda *_: ()),
            values=SimpleNamespace(noted_in=lambda built, *_: built),
        )
        keeper.after_start_hooks()
        # As in dbt, a table's test holds back its children.
        after = {
            node: [CHECK] if parents and node != CHECK else parents for node, parents in self._plan.parents.items()
        }
        self._turns.schedule(after, keeper.usual_seconds(after))
        seen, skipped = [], set()
        for _ in after:
            node = self._turns.next_node(1, skipped)
            result = {"status": "skipped"} if node in skipped else self._visit(keeper, node)
            if result["status"] == "success":
                seen.append(self._judge(node))
            else:
                skipped.update(child for child, parents in after.items() if node in parents)
            self.tell(protocol.NodeFinished(node, result))
            self._turns.done(node, has_failed=result["status"] == "error")
            self._turns.leave_thread(node)
        return seen

    def _visit(self, keeper, node):
        self._check_lease()
        self.tell(protocol.NodeStarted(node))
        task = SimpleNamespace(unique_id=node, is_batched=False, is_refresh=False, run=partial(self._run_task, node))
        return run_node(keeper, task)

    def _run_task(self, node, choose, triggers, witness):
        began, is_missing = self._cloud.time, node not in self._cloud.warehouse.tables
        decision = choose(Compiled(replaces=node == LOG and is_missing))
        if not decision.executes:
            return Execution("success" if decision.reuses else "error")
        if decision.action is Action.FINISH_HOOKS:
            return Execution("success")
        uris, job = (
            (triggers or self.order.triggers) if node == LOG else (),
            witness.before_statement(True, frozenset()),
        )
        status = self._query(node, [row for uri in uris for row in self._rows_for(self.order.triggers[uri])], job)
        if status == "success":
            witness.after_statement(None)
        return Execution(status, self._cloud.time - began)

    def _rows_for(self, tokens):
        """A row for each piece of news in a trigger. If it holds none, running the append doubles them."""
        table = self._cloud.warehouse.tables.get(LOG)
        return [token for token in tokens if not (table and token in table.rows)] or tokens

    def _query(self, node, rows=(), job=""):
        self._check_lease()
        warehouse = self._cloud.warehouse
        query = warehouse.begin(node, self._invocation, self.ticket, self._vars, rows)
        warehouse.jobs[job] = query
        self._process.sleep(query.ends_at - self._cloud.time + 1e-3)
        self.tell(protocol.Billed(warehouse.billed, 0))
        return "success" if query.succeeded else "fail" if node == CHECK else "error"

    def _judge(self, node):
        """A node that is called good, whether built or reused, holds what this run alone would have built."""
        self._check_lease()
        cloud, warehouse, name = self._cloud, self._cloud.warehouse, STAGE if node == CHECK else node
        table = warehouse.tables.get(name)
        warehouse.note_use(name, self.ticket)
        if node == LOG:
            if not {token for tokens in self.order.triggers.values() for token in tokens} <= set(table.rows):
                cloud.violations.append("an append was lost")
            return float("inf")
        if table is None or table.vars != {self._vars} or (node == CHECK and table not in warehouse.tested):
            cloud.violations.append(f"{node} was called good, but holds {table}")
        return table.uploads if table else -1


class Line:
    def __init__(self, dbt):
        self.send, self.ask = dbt.tell, dbt.ask
