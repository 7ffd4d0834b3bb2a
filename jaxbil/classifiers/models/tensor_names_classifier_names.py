"""The role of each of a classifier's tensors, by its name: a common one, or one that the user has mapped."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from jaxbil.errors import InputError, suggest

ENDS = ("embed", "head")
IGNORE = "ignore"
ROLES = ("embed", "left", "right", "both", "down", "head", IGNORE)

# In any letter case. Names such as w1 and l2 mean other things in other nets, and gate_proj implies an activation.
_COMMON = {
    "embed": "embed|embedding|w_e",
    "left": r"left|l(?=\.)|w_l|w_left|left_proj",
    "right": r"right|r(?=\.)|w_r|w_right|right_proj",
    "both": r"blocks(?=\.\d)",
    "down": r"down|d(?=\.)|w_d|w_down|down_proj",
    "head": "head|unembed|classifier|readout|w_u",
}
_TARGET = re.compile(r"(?P<role>[a-z]+)(?:\.(?P<layer>\d+))?(?:\.(?P<part>weight|bias|T))?")
_ANY_NUMBER = re.compile(r"\*|(?<![^.])N(?![^.])")


class Role(NamedTuple):
    """`layer` holds the numbers that order the layers. `series` is the name that they count in, if they are its own."""

    name: str
    part: str
    layer: tuple[int, ...] = ()
    series: str | None = None
    transposed: bool = False


def parse_names(words: Iterable[str]) -> dict[str, str]:
    """The mapping from its typed form.

    >>> parse_names(["w1=left, w2 = right", "out=head"])
    {'w1': 'left', 'w2': 'right', 'out': 'head'}
    """
    names: dict[str, str] = {}
    for pair in re.findall(r"[^\s,;]+", re.sub(r"\s*=\s*", "=", " ".join(words))):
        module, _, role = pair.partition("=")
        if not module or not role:
            raise InputError(f"The names are MODULE=ROLE pairs, as in w1=left w2=right; got {pair!r}.")
        if names.setdefault(module, role) != role:
            raise InputError(f"The names map {module} to both {names[module]} and {role}. Give it one role.")
    return names


def check_names(names: object) -> None:
    if not isinstance(names, Mapping) or not all(isinstance(text, str) for pair in names.items() for text in pair):
        raise InputError(f"names must map module names to roles, as in {{'w1': 'left', 'w2': 'right'}}; got {names!r}.")
    for module, target in names.items():
        match = _TARGET.fullmatch(target)
        if match is None or match["role"] not in ROLES:
            if module in ROLES:
                raise InputError(f"In the names, the module comes first and its role second: {target}={module}.")
            raise InputError(
                f"The names give {module} the unknown role {target!r}. {suggest(target, ROLES)} "
                "A role may go on with a layer's number, and then with .bias or .T, as in left.0.bias."
            )
        if match["layer"] and match["role"] in (*ENDS, IGNORE):
            raise InputError(f"The role {match['role']} belongs to no layer. Write {module}={match['role']}.")


def roles_of(tensors: Collection[str], names: Mapping[str, str]) -> dict[str, Role | None]:
    """Each tensor's role, or None. The user's names come before the common ones, and the longer before the shorter."""
    roles = {tensor: _common_role(tensor, tensors) for tensor in tensors}
    for key in sorted(names, key=lambda key: len(_ANY_NUMBER.sub("", key.removesuffix(".weight")))):
        roles.update(_mapped_roles(tensors, key, names[key]))
    return roles


def module_of(tensor: str) -> str:
    """A bare parameter counts as a module of its own."""
    return re.sub(r"\.(weight|bias)$", "", tensor)


def _common_role(tensor: str, tensors: Collection[str]) -> Role | None:
    """Only of Linear layers, since a bare parameter may be [in, out] as well as [out, in]."""
    for role, spellings in _COMMON.items():
        pattern = rf"(.*\.)?({spellings})([._]?\d+)?\.(?P<part>weight|bias)"
        if match := re.fullmatch(pattern, tensor, re.IGNORECASE):
            layer = _numbers(tensor)
            if role not in ENDS:
                return Role(role, match["part"].lower(), layer, _series(module_of(tensor)))
            # A numbered one may be part of a block, unless the number is that of a wrapper around the whole net.
            wrapper = match[1]
            if not layer or (wrapper and not match[3] and all(other.startswith(wrapper) for other in tensors)):
                return Role(role, match["part"].lower())
    return None


def _mapped_roles(tensors: Collection[str], key: str, target: str) -> dict[str, Role]:
    parts = _TARGET.fullmatch(target)
    assert parts is not None
    role = parts["role"]
    roles = {}
    for tensor, numbers in _matches(tensors, key, any_part=role == IGNORE).items():
        part = "bias" if "bias" in (parts["part"], tensor.rpartition(".")[2]) else "weight"
        found = Role(role, part, transposed=parts["part"] == "T")
        if parts["layer"]:
            found = found._replace(layer=(int(parts["layer"]),))
        elif role not in ENDS:
            found = found._replace(layer=numbers, series=_series(module_of(tensor)))
        roles[tensor] = found
    return roles


def _matches(tensors: Collection[str], key: str, any_part: bool) -> dict[str, tuple[int, ...]]:
    """The tensors that a key names, each with the numbers of its layer."""
    name = _pattern(key.removesuffix(".weight"))
    part = r"[^.]+" if any_part else "weight|bias"
    for before in ("()", r"(.*\.)"):  # a whole name means that module alone, so that 0 is not also blocks.0
        matches = {tensor: re.fullmatch(rf"{before}{name}(?:\.(?:{part}))?", tensor) for tensor in tensors}
        if found := {tensor: _numbers(".".join(match.groups())) for tensor, match in matches.items() if match}:
            return found
    modules = dict.fromkeys(map(module_of, tensors))
    raise InputError(f"The names map {key!r}, but no module's name ends in that. {suggest(key, modules)}")


def _pattern(key: str) -> str:
    """Its groups are a layer's numbers: the * of fc*, or the 3 of layers.3.w1, but not the 1 of w1 or of pair.1."""
    if _ANY_NUMBER.search(key):
        return r"(\d+)".join(map(re.escape, _ANY_NUMBER.split(key)))
    *parents, last = key.split(".")
    return r"\.".join([*(f"({part})" if part.isdecimal() else re.escape(part) for part in parents), re.escape(last)])


def _numbers(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", name)))


def _series(module: str) -> str:
    return re.sub(r"\d+", "*", module)
