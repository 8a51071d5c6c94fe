"""Runs a worker for a command that builds nothing."""

import contextlib
from dataclasses import replace
from functools import cached_property

from runner import protocol
from runner.cli.console import Console
from runner.migrate import stores as migrate
from runner.project import fingerprint
from runner.project.names import CACHE_FILE
from runner.project.plan import Selection
from runner.protocol import AnyQuestion, CacheOffer, Command, News, Question, Verdict
from runner.run.conversation import Conversation
from runner.run.orders import order_for, state_arguments
from runner.settings import Settings
from runner.state.ledger import Ledger
from runner.state.parse_cache import cache_key, find_prepared
from runner.state.request import Setup, setup_of


class Inspection(Conversation):
    def __init__(self, command: Command, settings: Settings, console: Console) -> None:
        self._store = console.services.store(settings.store)
        super().__init__(console.services.launch(settings), Ledger(self._store, console.execution.token), console.log)
        self._command = command
        self._settings = settings
        self._console = console
        # For `prepare`: the new parse cache, or why there is none.
        self.cache: bytes | None = None
        self.obstacle: str | None = None

    def run(self) -> Verdict:
        with contextlib.closing(self.worker):
            return self.ask(self._settings.selection)

    def ask(self, selection: Selection) -> Verdict:
        """The worker of `init` stays, to plan further selections on the same parse. Any other is heard to its end."""
        states = state_arguments(self._settings, self._console.services, self.worker, self._console.mask)
        self.verdict = None
        self.worker.send(order_for(self._command, replace(self._settings, selection=selection), None, states))
        while self.exit_code is None and not (self.verdict and self._command == "init"):
            if isinstance(message := self.worker.receive(1), Question):
                self.answer(message)
            elif message:
                self.hear(message)
        if trouble := self.trouble:
            raise trouble
        assert self.verdict
        return self.verdict

    @cached_property
    def _setup(self) -> Setup:
        return setup_of(self._settings, fingerprint.scan(self._settings.project_dir, self._settings.profiles_dir))

    def hear(self, news: News) -> None:
        match news:
            case protocol.Parsed():
                self.cache, self.obstacle = self.worker.take_file(CACHE_FILE), news.obstacle
            case protocol.LogLine() if self._command == "init":
                pass
            case protocol.LogLine(severity="INFO") if news.dbt_event and self._command != "deps":
                pass
            case _:
                super().hear(news)

    def reply_to(self, question: AnyQuestion) -> object:
        match question:
            case protocol.WantCache() if self._command == "prepare":
                return CacheOffer(None, keep=True)
            case protocol.WantCache():
                path = find_prepared(self._settings.project_dir, cache_key(self._settings, self._setup)).path
                return CacheOffer(str(path) if path else None, keep=False)
            case protocol.WantBaseline():
                return migrate.baseline(
                    self._store, self._console.execution.job, self._settings, self._setup, self.worker.give_file
                )
        return super().reply_to(question)
