"""Compiled Jinja, shared between runs. dbt compiles the same macros in every run, which is much of its time."""

import marshal
import os
import tempfile

from dbt_common.clients.jinja import MacroFuzzEnvironment
from dbt_common.tests import enable_test_caching

from runner.worker.engine.dbt_core.patches import wrap

_compiled = {}
_news = []


def remember():
    # dbt's own switch, which keeps the syntax trees of macros by their text.
    enable_test_caching()
    _news.append(tempfile.TemporaryFile("a+b", buffering=0))  # noqa: SIM115 - it lives as long as the process.
    wrap(MacroFuzzEnvironment, "compile", _compile)


def _compile(original, environment, source, *rest, **named):
    if rest or named or not isinstance(source, str):
        return original(environment, source, *rest, **named)
    key = source, type(environment).__qualname__, environment.code_generator_class.__qualname__
    if key not in _compiled:
        _compiled[key] = original(environment, source)
        _news[0].write(marshal.dumps((key, _compiled[key])))
    return _compiled[key]


def learn_from_forks():
    """Call this when no fork is running. A kill can cut the last entry short."""
    with open(os.dup(_news[0].fileno()), "rb") as file:  # noqa: PTH123
        file.seek(0)
        try:
            while True:
                key, code = marshal.load(file)
                _compiled[key] = code
        except (EOFError, ValueError):
            _news[0].truncate(0)
