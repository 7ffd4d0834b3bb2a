"""From text as people type it to clauses."""

import itertools
import re
import unicodedata
from typing import NamedTuple

from jaxbil.errors import InputError

Literal = tuple[int, bool]  # a variable, and False if it is negated

MOST_VARIABLES = 4096
MOST_CLAUSES = 4096
MOST_LITERALS = 8 * MOST_CLAUSES
MOST_CHARACTERS = 4_000_000
_MOST_TOKENS = 7 * MOST_LITERALS  # as in "and (not (x1))"
_DEEPEST = 100
_UNCOUNTED = 10**18  # exact sizes beyond this would be numbers with thousands of digits
_TOKEN = re.compile(
    r"(?P<comment>#\s.*)|(?P<variable>x_?(?:[0-9]+|\{[0-9]+\}))(?!\w)"
    r"|(?P<and>&&?|[\N{LOGICAL AND}\N{N-ARY LOGICAL AND}]|and\b|\\(?:wedge|land)\b)"
    r"|(?P<or>\|\|?|[\N{LOGICAL OR}\N{N-ARY LOGICAL OR}]|or\b|\\(?:vee|lor)\b)"
    r"|(?P<not>[~!\N{NOT SIGN}\N{TILDE OPERATOR}]|not\b|\\(?:neg|lnot)\b)"
    r"|(?P<open>[(\[])|(?P<close>[)\]])|(?P<constant>true|false)\b|(?P<other>\w+|\S)",
    re.IGNORECASE,
)


class _Node(NamedTuple):
    """An "and" or "or" of further nodes, or a "literal" `(variable, value)`. No negation is left above literals.

    `sizes` has its literals and clauses in each normal form, by what joins that form's clauses.
    """

    kind: str
    parts: tuple
    sizes: dict[str, tuple[int, int]]


_ONE_LITERAL = {"or": (1, 1), "and": (1, 1)}


def parse_clauses(text: str) -> tuple[list[frozenset[Literal]], str]:
    """The clauses, and "dnf" or "cnf". Any other shape is multiplied out into whichever is shorter."""
    if not isinstance(text, str):
        raise InputError(f"A formula is text, such as '(x0 & x3) | ~x1'; got {type(text).__name__}.")
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"A formula has at most {MOST_CHARACTERS:,} characters; got {len(text):,}. Simplify it.")
    tree = _Parser(text).whole()
    outer = min(tree.sizes, key=tree.sizes.__getitem__)
    literals, clauses = tree.sizes[outer]
    if literals > MOST_LITERALS or clauses > MOST_CLAUSES:
        raise InputError(
            f"This formula has over {MOST_CLAUSES:,} clauses or {MOST_LITERALS:,} literals, as a DNF and as a CNF. "
            "Simplify it."
        )
    return _clauses(tree, outer), "dnf" if outer == "or" else "cnf"


def _node(kind: str, parts: tuple[_Node, ...]) -> _Node:
    return _Node(kind, parts, {outer: _size(kind, parts, outer) for outer in ("or", "and")})


def _size(kind: str, parts: tuple[_Node, ...], outer: str) -> tuple[int, int]:
    literals = 0
    clauses = 0 if kind == outer else 1
    for part in parts:
        part_literals, part_clauses = part.sizes[outer]
        if kind == outer:
            literals += part_literals
            clauses += part_clauses
        else:  # each clause so far is joined with each of the part's
            literals = min(literals * part_clauses + part_literals * clauses, _UNCOUNTED)
            clauses = min(clauses * part_clauses, _UNCOUNTED)
    return literals, clauses


def _clauses(node: _Node, outer: str) -> list[frozenset[Literal]]:
    if node.kind == "literal":
        return [frozenset([node.parts])]
    if not node.sizes[outer][1]:
        return []  # a constant has removed it, however large its other parts
    parts = [_clauses(part, outer) for part in node.parts]
    if node.kind == outer:
        return list(itertools.chain.from_iterable(parts))
    return [frozenset().union(*chosen) for chosen in itertools.product(*parts)]


def _plain(character: str) -> str:
    if unicodedata.decomposition(character).startswith("<super>"):
        return character  # a power, not a digit of the variable's number
    return " " if unicodedata.category(character) == "Cf" else unicodedata.normalize("NFKC", character)[0]


class _Parser:
    """NOT binds tightest, then AND, then OR. `value` is False under an odd number of NOTs."""

    def __init__(self, text: str) -> None:
        self.text = text
        # Subscripts, full-width signs and zero-width marks, one for one so that columns stay right.
        plain = text.translate({ord(character): _plain(character) for character in set(text)})
        matches = list(itertools.islice(_TOKEN.finditer(plain), _MOST_TOKENS + 1))
        if len(matches) > _MOST_TOKENS:
            raise InputError(f"A formula has at most {_MOST_TOKENS:,} variables, signs and brackets. Simplify it.")
        tokens = [(match.lastgroup, match[0], match.start()) for match in matches if match.lastgroup != "comment"]
        self.tokens = [("end", "", len(text)), *reversed(tokens)]

    def whole(self) -> _Node:
        tree = self._joined("or", True, 0)
        self._take("'&', '|' or the end", "end")
        return tree

    def _joined(self, kind: str, value: bool, depth: int) -> _Node:
        parts: list[_Node] = []
        while not parts or (self.tokens[-1][0] == kind and self.tokens.pop()):
            parts.append(self._joined("and", value, depth) if kind == "or" else self._term(value, depth))
        return parts[0] if len(parts) == 1 else _node("or" if (kind == "or") == value else "and", tuple(parts))

    def _term(self, value: bool, depth: int) -> _Node:
        while self.tokens[-1][0] == "not" and self.tokens.pop():
            value = not value
        kind, word, column = self._take("a variable such as x3, '~' or '('", "variable", "open", "constant")
        if kind == "constant":
            return _node("and" if (word.lower() == "true") == value else "or", ())
        if kind == "variable":
            digits = re.sub(r"\D", "", word).lstrip("0") or "0"
            if len(digits) > 4 or int(digits) >= MOST_VARIABLES:
                raise self._error(column, f"Variables run from x0 to x{MOST_VARIABLES - 1}")
            return _Node("literal", (int(digits), value), _ONE_LITERAL)
        if depth == _DEEPEST:
            raise self._error(column, f"Brackets may be {_DEEPEST} deep")
        inner = self._joined("or", value, depth + 1)
        self._take(f"'&', '|' or a bracket to close the one at column {column + 1}", "close")
        return inner

    def _take(self, expected: str, *kinds: str) -> tuple[str | None, str, int]:
        kind, word, column = token = self.tokens.pop()
        if kind not in kinds:
            hint = " (write it as x0 & ~x1 | ~x0 & x1)" if word.lower() in ("^", "xor", "⊕") else ""
            raise self._error(column, f"Expected {expected}, and found {repr(word[:20]) if word else 'the end'}{hint}")
        return token

    def _error(self, column: int, cause: str) -> InputError:
        start = max(0, column - 60)
        excerpt = re.sub(r"\s", " ", self.text[start : column + 20])
        return InputError(f"{cause}, at column {column + 1} of the formula:\n  {excerpt}\n  {' ' * (column - start)}^")
