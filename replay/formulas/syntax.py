"""The grammar of formulas: text in, a tree of bounded depth out."""

import re
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from replay.errors import FormulaError
from replay.formulas.names import BRACKETED_NAME, require_plain_text, unbracket

if TYPE_CHECKING:
    from lark import Lark, ParseTree

MAX_LENGTH = 10_000
MAX_DEPTH = 200
IDENTIFIER = r"[^\W\d]\w*"

# Precedence is Java's. Every rule keeps a named token, which gives its node a position.
_GRAMMAR = rf"""
?start: any | any QUESTION start ":" start -> choice
?any: all | all (OR all)+ -> logic
?all: bit_or | bit_or (AND bit_or)+ -> logic
?bit_or: bit_and | bit_or BIT_OR bit_and -> binary
?bit_and: equality | bit_and BIT_AND equality -> binary
?equality: order | order EQUALITY order -> comparison
?order: sum | sum ORDER sum -> comparison | sum IN sum ("," sum)* -> membership
?sum: product | sum SIGN product -> binary
?product: prefixed | product FACTOR prefixed -> binary
?prefixed: atom | (SIGN | NOT) prefixed -> unary | CAST prefixed -> cast
?atom: NUMBER -> number
     | TEXT -> text
     | QUOTED -> quoted
     | NAME -> name
     | BRACKETED -> column
     | NAME _arguments -> call
     | atom "." NAME _arguments -> method
     | OPEN start ("," start)* ")" -> group
_arguments: OPEN (start ("," start)*)? ")"

QUESTION: "?"
OR: "||"
AND: "&&"
BIT_OR: "|"
BIT_AND: "&"
NOT: "!"
OPEN: "("
EQUALITY: /==|!=|=/
ORDER: /<=|>=|<|>/
SIGN: /[+-]/
FACTOR: /[*\/%]/
IN.2: /(icase\s+)?(not\s+)?in\b/
CAST.2: /\(\s*(byte|short|int|long|float|double|boolean|String)\s*\)/
NUMBER: /([0-9]+(_[0-9]+)*(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?[lLfFdD]?(?!\w)/
TEXT: /`[^`]*`|"[^"]*"/
QUOTED: /'[^']*'/
NAME: /{IDENTIFIER}/
BRACKETED: /{BRACKETED_NAME}/
%ignore /\s+/
"""

_ASSIGNMENT = re.compile(rf"\s*+({BRACKETED_NAME}|\w[\w ]*+)\s*+=(?!=)")
_CONTEXT_CHARACTERS = 50
WORD_REMEDIES = {
    "and": "Write && for 'and'.",
    "or": "Write || for 'or'.",
    "not": "Write ! for 'not', as in !(Price > 10).",
    "if": "Write a choice as condition ? a : b.",
    "case": "Write a choice as condition ? a : b.",
    "is": "Write isNull(X) or !isNull(X), and otherwise ==.",
    "between": "Write inRange(X, low, high).",
    "like": "Write X.startsWith(`A`), X.contains(`A`) or X.matches(`A.*`).",
}
"""For the words of Python and SQL that formulas do not have."""
_REMEDIES = {
    r"~": WORD_REMEDIES["not"],
    r"\^|(?<=\*)\*": "For a power, write pow(x, y).",
    r"[<>]": "Comparisons do not chain: write a < x && x < b.",
    r",": "Pass several formulas as a list, with a string for each.",
    r"`[^`]*$|'[^']*$|\"[^\"]*$": "This quote is never closed.",
    r"\w": "An operator is missing. A name with spaces goes in square brackets, like [Bid Size].",
}
_GENERAL_REMEDY = "Remove it, or add what is missing before it."


@dataclass(frozen=True)
class Syntax:
    """One step of a formula. `kind` is the grammar's name for it, and `token` its operator or text."""

    kind: str
    token: str
    position: int
    children: tuple[Syntax, ...]


def parse(text: str, start: int = 0) -> Syntax:
    """The tree of `text[start:]`, with positions counted from the beginning of `text`."""
    from lark import UnexpectedInput, UnexpectedToken

    try:
        tree = _parser().parse(" " * start + text[start:])
    except UnexpectedInput as error:
        if isinstance(error, UnexpectedToken) and error.token.type == "$END":
            reason = "The formula ends too soon. A value, a ':' or a closing bracket is missing."
            raise error_at(text, len(text), reason) from None
        position = error.pos_in_stream or 0
        raise error_at(text, position, _describe_unexpected(text, position)) from None
    return _to_syntax(tree, text, depth=1)


def split_assignment(text: str) -> tuple[str | None, int]:
    """The name in "Name=...", if there is one, and where the rest starts."""
    match = _ASSIGNMENT.match(text)
    return (unbracket(match[1]), match.end()) if match else (None, 0)


def require_readable(text: str) -> None:
    """Refuse text that is not worth parsing."""
    if len(text) > MAX_LENGTH:
        raise FormulaError(
            f"The formula has {len(text):,} characters, and the limit is {MAX_LENGTH:,}. "
            "Split it into several columns, or pass a long list in params."
        )
    require_plain_text(text)
    if not text.strip():
        raise FormulaError("The formula is empty. Write one, or leave the argument out.")


def error_at(text: str, position: int, reason: str) -> FormulaError:
    """An error that shows the formula, with a caret under `position`."""
    first, last = max(0, position - _CONTEXT_CHARACTERS), position + _CONTEXT_CHARACTERS
    before = ("..." if first else "") + text[first:position]
    after = text[position:last] + ("..." if last < len(text) else "")
    line = re.sub(r"\s", " ", before + after)
    return FormulaError(f"{reason}\n    {line}\n    {' ' * len(before)}^")


@cache
def _parser() -> "Lark":
    from lark import Lark  # Imported and built on first use, to keep `import replay` quick.

    return Lark(_GRAMMAR, parser="lalr")


def _describe_unexpected(text: str, position: int) -> str:
    word = re.sub(r"(?s)^(\w{1,30}|.).*", r"\1", text[position:])
    # A leading word such as `not` is read as a column's name, so the parser stops only at what follows it.
    before = re.findall(r"\w+$", text[:position].rstrip()[-_CONTEXT_CHARACTERS:])
    remedies = [WORD_REMEDIES[each] for each in map(str.lower, [*before, word]) if each in WORD_REMEDIES]
    remedies += [remedy for start, remedy in _REMEDIES.items() if re.compile(start).match(text, position)]
    return f"Unexpected {word!r} in the formula. {next(iter(remedies), _GENERAL_REMEDY)}"


def _to_syntax(tree: "ParseTree", text: str, depth: int) -> Syntax:
    token = next(child for child in tree.children if isinstance(child, str))
    position = token.start_pos or 0
    if depth > MAX_DEPTH:
        reason = f"The formula is nested more than {MAX_DEPTH} deep. Split it into several columns."
        raise error_at(text, position, reason)
    children = [_to_syntax(child, text, depth + 1) for child in tree.children if not isinstance(child, str)]
    if tree.data == "group" and len(children) == 1:
        return children[0]
    return Syntax(str(tree.data), str(token), position, tuple(children))
