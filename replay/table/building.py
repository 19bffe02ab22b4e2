"""What the methods that build on a table share. Each normalises its arguments and hands them to an operator.

Importing an operator compiles its kernels, so a method imports its operator only when it is called.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

from replay.engine.node import Node
from replay.errors import QueryError
from replay.formulas import Call, Formula, compile_call, parse_names
from replay.table.labels import flattened
from replay.table.outputs import Outputs

type Formulas = Formula | Iterable[Formula]
type Names = str | Sequence[str]
type Params = Mapping[str, object] | None


class Building(Outputs):
    def _derived(self, build: Callable[[], Node], *others: Building) -> Self:
        self._require_same_simulation(others)
        with self._query.between_cycles():
            node = build()
            return type(self)(
                self._query, node, self._query.add(node, [self._history, *(each._history for each in others)])
            )

    def _require_same_simulation(self, others: Iterable[object]) -> None:
        for other in others:
            if not isinstance(other, Building):
                raise QueryError(f"Expected a live table, but got {type(other).__name__}. Add it with add_table first.")
            if other._query is not self._query:
                raise QueryError(
                    "These tables belong to different simulations. Add both to one, so they share a clock."
                )

    def _calls(self, formulas: Formulas, params: Params) -> list[Call]:
        return [compile_call(each, self._node.visible, params) for each in flattened([formulas])]

    def _names(self, names: Names | None) -> list[str]:
        found = parse_names(names, self._node.visible)
        for name in found:
            if name not in self._node.visible and re.match(r".*=|\w+\(", name):
                raise QueryError(
                    f"Expected the name of a column, but {name!r} is a formula. Give several aggregates as one list, as"
                    " in ['V=sum(Size)', 'N=count()']. To group or sort by a formula, make it a column with update."
                )
        return found
