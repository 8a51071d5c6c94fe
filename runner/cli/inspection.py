"""Runs a worker for a command that builds nothing."""

import contextlib
from functools import cached_property

from runner import protocol
from runner.execution import Execution
from runner.logs import Log
from runner.migrate import stores as migrate
from runner.outcome import Refused
from runner.project import fingerprint
from runner.project.names import CACHE_FILE
from runner.protocol import AnyQuestion, CacheOffer, Command, News, Question, Verdict
from runner.run.conversation import Conversation
from runner.run.orders import order_for
from runner.run.services import Services
from runner.run.stored_state import state_arguments
from runner.settings import Settings
from runner.state.ledger import Ledger
from runner.state.parse_cache import cache_key, find_prepared
from runner.state.request import Setup, setup_of


class Unparsed(Refused):
    """A parse failed, and not for its syntax. `doubt` says what else could make the job's own parse succeed."""

    def __init__(self, message: str, doubt: str) -> None:
        super().__init__(message)
        self.doubt = doubt


class Inspection(Conversation):
    def __init__(self, command: Command, settings: Settings, log: Log) -> None:
        self._services = Services()
        self._store = self._services.store(settings.store)
        self._execution = Execution.from_environment(settings.env)
        super().__init__(self._services.launch(settings), Ledger(self._store, self._execution.token), log)
        self._command = command
        self._settings = settings
        # For `prepare`: the new parse cache, or why there is none.
        self.cache: bytes | None = None
        self.obstacle: str | None = None

    def run(self) -> Verdict:
        with contextlib.closing(self.worker):
            states = state_arguments(self._settings, self._services, self.worker, self._log.mask)
            self.worker.send(order_for(self._command, self._settings, None, states))
            while self.exit_code is None:
                if isinstance(message := self.worker.receive(1), Question):
                    self.answer(message)
                elif message:
                    self.hear(message)
        if trouble := self.trouble:
            text, doubt = self._log.mask(str(trouble)), self.verdict and self.verdict.doubt
            raise Unparsed(text, doubt) if doubt else type(trouble)(text)
        assert self.verdict
        return self.verdict

    @cached_property
    def _setup(self) -> Setup:
        return setup_of(self._settings, fingerprint.scan(self._settings.project_dir, self._settings.profiles_dir))

    def hear(self, news: News) -> None:
        match news:
            case protocol.Parsed():
                self.cache, self.obstacle = self.worker.take_file(CACHE_FILE), news.obstacle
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
                    self._store, self._execution.job, self._settings, self._setup, self.worker.give_file
                )
        return super().reply_to(question)
