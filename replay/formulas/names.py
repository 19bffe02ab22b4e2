"""Lists of column names, and of pairs of them, as `by`, `on` and `joins` take them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeGuard

from replay.errors import FormulaError, short_repr

# One inner level of brackets is allowed, for names like "Price [USD]".
BRACKETED_NAME = r"\[(?:[^\[\]]|\[[^\[\]]*\])+\]"

_ITEM = re.compile(rf"(?:^|,)((?:{BRACKETED_NAME}|[^,])*)")
_SIDE = rf"\s*+({BRACKETED_NAME}\s*+|[^<>=!]++)"
_PAIR = re.compile(rf"{_SIDE}(?:(==|>=|<=|[=<>]){_SIDE})?")


@dataclass(frozen=True)
class Pair:
    """Two names and what stood between them: "=", ">", ">=", "<", "<=", or "" for one bare name."""

    left: str
    operator: str
    right: str


def parse_names(spec: str | Sequence[str] | None, known: Iterable[str] = ()) -> list[str]:
    """The names in "Sym, Exchange" or in a list. A `known` name is taken whole, whatever it holds."""
    columns = set(known)
    names = [item if item in columns else unbracket(item) for item in _items(spec, columns)]
    for name, count in Counter(names).items():
        if count > 1:
            raise FormulaError(f"The column {name!r} is listed {count} times. List it once.")
    return names


def parse_pairs(spec: str | Sequence[str] | None, known: Iterable[str] = ()) -> list[Pair]:
    """The pairs in "Sym,Timestamp>QuoteTime" or in a list. A `known` name is taken whole."""
    columns = set(known)
    return [Pair(item, "", item) if item in columns else _pair(item) for item in _items(spec, columns)]


def unbracket(name: str) -> str:
    """The name itself, without the spaces or square brackets around it."""
    name = name.strip()
    return name[1:-1] if re.fullmatch(BRACKETED_NAME, name) else name


def is_list(value: object) -> TypeGuard[Iterable[object]]:
    """Whether `value` has items. Text has none here, and nor has an array without dimensions."""
    return isinstance(value, Iterable) and not isinstance(value, str | bytes) and getattr(value, "ndim", 1) != 0


def require_plain_text(text: str) -> None:
    """Refuse NUL, which ends a name in Arrow's C interface, and the lone surrogates that UTF-8 cannot hold."""
    if found := re.search(r"[\0\ud800-\udfff]", text):
        raise FormulaError(f"{short_repr(text)} holds {found[0]!r}, which cannot be used. Check its encoding.")


def _items(spec: object, columns: set[str]) -> list[str]:
    if spec is None or (isinstance(spec, str) and not spec.strip() and spec not in columns):
        return []
    items: list[str] = []
    for entry in spec if is_list(spec) else [spec]:
        if not isinstance(entry, str):
            raise FormulaError(
                f"Expected column names, not {short_repr(entry)}. "
                "Pass a string like 'Sym,Exchange', or a list of strings."
            )
        require_plain_text(entry)
        items += [entry] if entry in columns else _split(entry)
    return items


def _split(text: str) -> list[str]:
    items = [item.strip() for item in _ITEM.findall(text)]
    if not all(items):
        raise FormulaError(f"A name is missing in {short_repr(text)}. Write one name between commas.")
    return items


def _pair(item: str) -> Pair:
    match = _PAIR.fullmatch(item)
    if match is None:
        raise FormulaError(
            f"Cannot read {short_repr(item)}. Write one name, or two names with =, >, >=, < or <= "
            "between them. Put a name that holds one of those signs in square brackets."
        )
    left, operator, right = match.groups("")
    return Pair(unbracket(left), operator.replace("==", "="), unbracket(right or left))
