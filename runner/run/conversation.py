"""The supervisor's side of the protocol: the one place where a worker's messages are told apart."""

from abc import ABC, abstractmethod
from typing import assert_never

from runner import protocol
from runner.logs import Log
from runner.outcome import Ending, Refused, RunError, WorkerKilled
from runner.protocol import Answer, AnyQuestion, BaselineOffer, CacheOffer, Inheritance, News, Verdict
from runner.run.services import Worker
from runner.state.ledger import Ledger


class Conversation(ABC):
    """What every command needs. A build also overrides the methods that raise here."""

    def __init__(self, worker: Worker, ledger: Ledger, log: Log) -> None:
        self.worker = worker
        self.verdict: Verdict | None = None
        self.exit_code: int | None = None
        self._ledger = ledger
        self._log = log

    def hear(self, news: News) -> None:
        match news:
            case protocol.LogLine():
                self.on_log(news)
            case protocol.Secrets():
                self._log.mask.add(news.values)
            case protocol.Parsed():
                self.on_parsed(news)
            case protocol.NodeStarted():
                self.on_node_started(news)
            case protocol.NodeFinished():
                self.on_node_finished(news)
            case protocol.Billed():
                self.on_billed(news)
            case protocol.MarkAhead() | protocol.SaveTable() | protocol.SaveTest():
                self.on_record(news)
            case protocol.Suspects():
                self.on_suspects(news)
            case protocol.HooksDone() | protocol.ClaimsChanged() | protocol.Awaiting():
                self.on_turn_news(news)
            case protocol.Checked():
                self.on_checked(news)
            case protocol.Verdict():
                self.verdict = news
            case protocol.Exited():
                self.exit_code = news.code
            case _:
                assert_never(news)

    def answer(self, question: AnyQuestion) -> None:
        value: object = None
        match question:
            case protocol.WantCache():
                value = self.offer_cache()
            case protocol.WantBaseline():
                value = self.offer_baseline()
            case protocol.Ready():
                self.open_warehouse(question)
            case protocol.WantTurn():
                value = self.take_turn(question)
            case protocol.WantHooks():
                self.take_hooks(question)
            case protocol.Planned():
                self.adopt_plan(question)
            case protocol.WantRecords():
                value = self._ledger.read(question.keys)
            case protocol.WantInheritance():
                value = self.offer_inheritance(question)
            case protocol.MarkTable():
                self.mark_table(question)
            case protocol.WantProduction():
                value = self.offer_production(question)
            case protocol.KeepDocs():
                self.keep_docs(question)
            case _:
                assert_never(question)
        self.worker.send(Answer(question.id, value))

    @property
    def trouble(self) -> Ending | None:
        """What went wrong, by the worker's verdict or, when it died without one, by its exit code."""
        verdict, code = self.verdict, self.exit_code or 0
        if verdict and verdict.trouble is None:
            return None
        if verdict and verdict.trouble != "out_of_memory":
            return (Refused if verdict.trouble == "refused" else RunError)(verdict.message)
        if verdict or code == -9:
            what = "ran out of memory" if verdict else "was killed by SIGKILL, as happens when it is out of memory"
            return WorkerKilled(
                f"dbt {what}. Raise the job's memory (gcloud run jobs update JOB --memory 2Gi), or lower --threads."
            )
        return (WorkerKilled if code < 0 else RunError)(f"dbt ended with code {code} before it had finished.")

    def on_log(self, line: protocol.LogLine) -> None:
        self._log.emit(line.severity, "dbt", line.message, **({"dbt_event": line.dbt_event} if line.dbt_event else {}))

    @abstractmethod
    def on_parsed(self, parsed: protocol.Parsed) -> None: ...

    @abstractmethod
    def offer_cache(self) -> CacheOffer: ...

    @abstractmethod
    def offer_baseline(self) -> BaselineOffer: ...

    def open_warehouse(self, question: protocol.Ready) -> None:
        raise _out_of_place(question)

    def take_turn(self, question: protocol.WantTurn) -> protocol.Turn:
        raise _out_of_place(question)

    def take_hooks(self, question: protocol.WantHooks) -> None:
        raise _out_of_place(question)

    def on_turn_news(self, news: protocol.HooksDone | protocol.ClaimsChanged | protocol.Awaiting) -> None:
        raise _out_of_place(news)

    def adopt_plan(self, question: protocol.Planned) -> None:
        raise _out_of_place(question)

    def offer_inheritance(self, question: protocol.WantInheritance) -> Inheritance:
        raise _out_of_place(question)

    def mark_table(self, question: protocol.MarkTable) -> None:
        raise _out_of_place(question)

    def keep_docs(self, question: protocol.KeepDocs) -> None:
        raise _out_of_place(question)

    def offer_production(self, question: protocol.WantProduction) -> protocol.Production:
        raise _out_of_place(question)

    def on_checked(self, news: protocol.Checked) -> None:
        raise _out_of_place(news)

    def on_node_started(self, news: protocol.NodeStarted) -> None:
        raise _out_of_place(news)

    def on_node_finished(self, news: protocol.NodeFinished) -> None:
        raise _out_of_place(news)

    def on_billed(self, news: protocol.Billed) -> None:
        raise _out_of_place(news)

    def on_record(self, news: protocol.MarkAhead | protocol.SaveTable | protocol.SaveTest) -> None:
        raise _out_of_place(news)

    def on_suspects(self, news: protocol.Suspects) -> None:
        raise _out_of_place(news)


def _out_of_place(message: protocol.Message) -> RunError:
    return RunError(f"The worker sent {type(message).__name__}, though it was not told to build.")
