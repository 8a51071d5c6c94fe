"""What has been found so far in one piece of SQL."""

from dataclasses import dataclass, field

from sqlglot import exp

from runner.sql import Effects, Name


@dataclass(frozen=True, eq=False)
class Cause:
    """One reason why the same inputs can give another result."""

    reason: str
    is_clock: bool = False
    is_opaque: bool = False
    # Set only where an audit column may forgive it.
    node: exp.Expr | None = None
    # Where a literal with a value of the run stands in the text.
    span: tuple[int, int] | None = None


@dataclass
class Findings:
    tables: set[Name] = field(default_factory=set)
    routines: set[Name] = field(default_factory=set)
    inserts: set[Name] = field(default_factory=set)
    rewrites: set[Name] = field(default_factory=set)
    defines: set[Name] = field(default_factory=set)
    # Each `current_date`, with its zone.
    dates: list[tuple[str, exp.Expr]] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)

    def impure(self, reason: str) -> None:
        self.causes.append(Cause(reason))

    def opaque(self, reason: str) -> None:
        self.causes.append(Cause(reason, is_opaque=True))

    def clock(self, name: str, node: exp.Expr) -> None:
        self.causes.append(Cause(f"calls {name}", is_clock=True, node=node))

    def reading(self, text: str, audit_candidates: frozenset[str] = frozenset()) -> Effects:
        # The reason to give is the one that is hardest to be rid of.
        worst = max(self.causes, key=lambda cause: (cause.is_opaque, cause.node is None), default=None)
        return Effects(
            text=text,
            tables=frozenset(self.tables),
            routines=frozenset(self.routines),
            writes=frozenset(self.inserts | self.rewrites),
            inserts=frozenset(self.inserts - self.rewrites),
            defines=frozenset(self.defines),
            zones=frozenset(zone for zone, _ in self.dates),
            impurity=worst.reason if worst else None,
            reads_clock=any(cause.is_clock for cause in self.causes),
            is_opaque=any(cause.is_opaque for cause in self.causes),
            audit_candidates=audit_candidates,
        )
