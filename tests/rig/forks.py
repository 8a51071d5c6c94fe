"""Starts Python commands as forks of a process that has imported and warmed dbt once.

Each is a real process: the supervisor runs the real command and talks to the real worker over pipes. Only the `exec`
is saved. A fork wants no other threads, so the supervisor asks the server for its workers, and the server reaps both.
"""

import contextlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import types
from pathlib import Path
from typing import NamedTuple

_REAP_SECONDS = 0.01


class Launch(NamedTuple):
    # The interpreter, its options, and then `-m MODULE` or `-c CODE` with the arguments.
    command: list[str]
    env: dict[str, str]
    cwd: str
    # Set for a worker.
    supervisor: int | None = None


class Forked:
    """As much of `Popen` as the tests and the supervisor use. `streams` are the descriptors for 0, 1 and 2."""

    def __init__(self, line, launch, streams):
        self.args, self.returncode = launch.command, None
        self._waiting = threading.Lock()
        self._replies, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(line, [b"."], [theirs.fileno(), *streams])
        self._replies.sendall(json.dumps(launch).encode() + b"\n")
        self.pid = self._receive()

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        """Several threads may wait at once."""
        if not self._waiting.acquire(timeout=-1 if timeout is None else timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        try:
            if self.returncode is None:
                if not select.select([self._replies], [], [], timeout)[0]:
                    raise subprocess.TimeoutExpired(self.args, timeout)
                self.returncode = self._receive()
                self._replies.close()
            return self.returncode
        finally:
            self._waiting.release()

    def send_signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _receive(self):
        number = self._replies.recv(4, socket.MSG_WAITALL)
        assert number, "The fork server has ended."
        return int.from_bytes(number, signed=True)


class Server:
    """Lives in the warm process. `prepare(launch, workers)` runs first in each fork, whose `workers` grows later."""

    def __init__(self, line=None, prepare=lambda launch, workers: None):
        self._requests, self._line = line or socket.socketpair()
        self._prepare = prepare
        # For each fork that is running: where its exit code goes.
        self._replies = {}

    def serve(self):
        """Until stdin closes, as it does however the tests end."""
        while not self._step(sys.stdin):
            pass
        for pid in self._replies:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)

    def run(self, launch, streams):
        """Serve one command and its workers, and give its exit code."""
        ours, theirs = socket.socketpair()
        with ours, self._requests, self._line:
            self._fork(launch, streams, theirs)
            while self._replies:
                self._step()
            return int.from_bytes(ours.recv(8)[4:], signed=True)

    def _step(self, *others):
        ready = select.select([self._requests, *others], [], [], _REAP_SECONDS if self._replies else None)[0]
        if self._requests in ready:
            self._accept()
        self._reap()
        return set(ready) & set(others)

    def _accept(self):
        reply, *streams = socket.recv_fds(self._requests, 1, 4)[1]
        reply = socket.socket(fileno=reply)
        with reply.makefile("rb") as file:
            request = file.readline()
        # Whoever asks may be killed at any moment.
        if request.endswith(b"\n"):
            self._fork(Launch(*json.loads(request)), streams, reply)
        for stream in streams:
            os.close(stream)

    def _reap(self):
        from tests.rig import templates

        for pid in list(self._replies):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                with self._replies.pop(pid) as reply:
                    _send(reply, os.waitstatus_to_exitcode(status))
                if not self._replies:
                    templates.learn_from_forks()

    def _fork(self, launch, streams, reply):
        sys.stdout.flush()
        if pid := os.fork():
            self._replies[pid] = reply
            return
        code = 1
        try:
            if launch.supervisor:
                os.setsid()
            _send(reply, os.getpid())
            for inherited in (reply, self._requests, *self._replies.values()):
                inherited.close()
            _enter(launch, streams)
            self._prepare(launch, _fork_workers(self._line))
            _interpret(launch.command)
            code = 0
        except SystemExit as ending:
            code = ending.code or 0
        except BaseException:
            traceback.print_exc()
        finally:
            try:
                sys.stdout.flush()
            finally:
                os._exit(code if isinstance(code, int) else 1)


class Client:
    """The tests' end. The server is started when it is first needed."""

    def __init__(self, python, env, cwd):
        self._python, self._env, self._cwd, self._server = python, env, cwd, None
        self._starting = threading.Lock()

    def can_run(self, env):
        """Python reads these only as it starts."""
        names = (name for name in env | self._env if name.startswith(("PYTHON", "LC_", "LANG", "LD_")))
        return all(env.get(name) == self._env.get(name) for name in names)

    def popen(self, command, env, cwd, stdin, stdout, stderr):
        with self._starting:
            self._server = self._server or self._start_server()
        launch = Launch(list(map(str, command)), env, str(cwd))
        return Forked(self._line, launch, [stream.fileno() for stream in (stdin, stdout, stderr)])

    def _start_server(self):
        requests, self._line = socket.socketpair()
        with requests:
            ends = requests.fileno(), self._line.fileno()
            start = [self._python, "-m", "tests.rig.warm", *map(str, ends)]
            return subprocess.Popen(start, env=self._env, cwd=self._cwd, stdin=subprocess.PIPE, pass_fds=ends)

    def close(self):
        if self._server:
            self._server.communicate()
            self._line.close()


def _send(reply, number):
    with contextlib.suppress(OSError):
        reply.sendall(number.to_bytes(4, signed=True))


def _enter(launch, streams):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    for stream in set(streams):
        os.close(stream)
    buffering = 1 if launch.env.get("PYTHONUNBUFFERED") else -1
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout = os.fdopen(1, "w", buffering, closefd=False)
    sys.stderr = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
    os.chdir(launch.cwd)
    os.environ.clear()
    os.environ.update(launch.env)
    time.tzset()
    tempfile.tempdir = None


def _fork_workers(line):
    from runner.run import worker_process
    from runner.worker.engine.dbt_core.patches import patch

    workers = []

    def popen(command, env, **_):
        stdin, stdout, stderr = os.pipe(), os.pipe(), os.pipe()
        theirs = stdin[0], stdout[1], stderr[1]
        worker = Forked(line, Launch(command, env, str(Path.cwd()), os.getpid()), theirs)
        for end in theirs:
            os.close(end)
        worker.stdin = os.fdopen(stdin[1], "wb")
        worker.stdout, worker.stderr = os.fdopen(stdout[0], "rb"), os.fdopen(stderr[0], "rb")
        workers.append(worker)
        return worker

    patch(worker_process, "subprocess", types.SimpleNamespace(Popen=popen, PIPE=subprocess.PIPE))
    return workers


def _interpret(command):
    at = next(at for at, word in enumerate(command) if word in ("-m", "-c"))
    how, what, *args = command[at:]
    sys.argv = [how, *args]
    if how == "-m":
        runpy.run_module(what, run_name="__main__")
    else:
        exec(what, {"__name__": "__main__"})
