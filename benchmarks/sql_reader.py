"""Prints how much longer `effects()` takes on four times as much SQL. A linear reader gives about 4."""

import gc
import time
from collections.abc import Callable

from runner.sql import effects

STAMPED = "with a as (select id, current_timestamp as loaded from s.t) "

# Each shape's first words, its part number n, and its last words.
SHAPES: dict[str, tuple[str, Callable[[int], str], str]] = {
    "a union over one CTE": ("with a as (select 1 as id) from a", lambda n: f" union all select {n} from a", ""),
    "a union of tables": ("select 1", lambda n: f" union all select id from s.t{n}", ""),
    "a union with an audit column": (STAMPED + "select * from a", lambda _: " union all select * from a", ""),
    "a clock in each branch": ("select 1 as loaded", lambda _: " union all select current_timestamp as loaded", ""),
    "many clocks": ("select 1", lambda n: f", current_timestamp as c{n}", " from s.t"),
    "a chain of CTEs": ("with c0 as (select 1)", lambda n: f", c{n + 1} as (select * from c{n})", " select 1"),
    "joins": (STAMPED + "select 1 from a", lambda n: f" join a as a{n} using (id) join s.t{n} using (id)", ""),
    "subqueries in a condition": ("select 1 where true", lambda n: f" or exists (select 1 from s.t{n})", ""),
    "a script": ("", lambda n: f"insert into s.t{n} select * from s.u;", ""),
    "SQL that does not parse": ("selct", lambda n: f" delete from s.t{n} where", ""),
}


def seconds(first: str, part: Callable[[int], str], last: str, size: int) -> float:
    sql = first + "".join(map(part, range(size // len(part(1000))))) + last
    gc.collect()
    began = time.process_time()
    effects(sql, "bigquery", ["loaded"])
    return time.process_time() - began


def main() -> None:
    effects("select 1", "bigquery")
    for name, shape in SHAPES.items():
        short, long = seconds(*shape, 100_000), seconds(*shape, 400_000)
        print(f"{name:30} {short:6.2f} s at 100 KB {long:7.2f} s at 400 KB  {long / short:5.1f}x", flush=True)


if __name__ == "__main__":
    main()
