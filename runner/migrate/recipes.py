"""A build of format 2 has no trace. Its recipe covers every macro, var and variable that its code's words reached."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from runner.project.mentions import COMPUTED, STRING, Mentions
from runner.records import Recipe, digest

_NAMING_MACROS = {"generate_schema_name", "generate_alias_name", "generate_database_name"}


@dataclass(frozen=True)
class WordRecipes:
    """Makes such a recipe for the code as it is now, so that an upgrade makes nothing count as modified."""

    mentions: Mentions
    # The names of dbt's own macros.
    internal: Sequence[str]
    dispatch: object
    sample: str
    # Gives what `target` or `graph` stands for.
    context: Callable[[str], object]
    env: Mapping[str, str]

    def complete(self, recipe: Recipe, codes: Sequence[str]) -> Recipe:
        dbts = {name.partition("__")[2] or name for name in self.internal} - _NAMING_MACROS
        replacing = (
            name for name in dbts & self.mentions.macros.keys() if not name.startswith(("materializ", "test_"))
        )
        (over_macros, over_own, over_all), *found = map(self._digests, (" ".join(replacing), *codes))
        macros, own_vars, all_vars = zip(*found, strict=True)
        text = " ".join(map(self.mentions.code_reached_by, codes))
        names = set(STRING.findall(text))
        if "env_var" in COMPUTED.findall(text):
            pieces = tuple(piece.upper() for piece in names)
            names.update(name for name in self.env if name.upper().startswith(pieces) or name.upper().endswith(pieces))
        context = [self.context(name) if re.search(rf"\b{name}\b", text) else None for name in ("target", "graph")]
        return replace(
            recipe,
            macros=digest([[over_macros, over_own, digest(self.dispatch)], macros]),
            values=digest([self.sample, own_vars, context]),
            given=digest([[*all_vars, over_all], {name: self.env[name] for name in names if name in self.env}]),
        )

    def _digests(self, code: str) -> tuple[str, str, str]:
        """Of the macros that it reaches, of the vars as the files define them, and of those as the run has them."""
        mentions, reached = self.mentions, self.mentions.reached_by(code)
        names = [name[1:] for name in reached if name[0] == "$"]
        return (
            digest({name: mentions.macros[name] for name in reached if name[0] != "$"}),
            digest({name: mentions.own_vars[name] for name in names if name in mentions.own_vars}),
            digest({name: mentions.vars[name] for name in names}),
        )
