"""A classifier's tensors arranged into an embedding, layers and a head by their names, or refused with the reason."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from jaxbil.errors import InputError, suggest
from jaxbil.storage.options import MOST_LAYERS

_OUTER_ROLES = ("embed", "head")
_IGNORE = "ignore"
_ROLES = ("embed", "left", "right", "both", "down", "head", _IGNORE)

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

_NORM = re.compile(r"norm|(^|[._])(ln|bn|rms)[\d._]|running_(mean|var)$", re.IGNORECASE)
_MOST_LISTED = 8


class _Role(NamedTuple):
    """`layer` holds the numbers that order the layers. `series` is the name that they count in, if they are its own."""

    name: str
    part: str
    layer: tuple[int, ...] = ()
    series: str | None = None
    transposed: bool = False


@dataclasses.dataclass(frozen=True)
class LinearNames:
    """The file's names for a matrix and its bias."""

    weight: str
    bias: str | None
    transposed: bool


Modules = dict[str, LinearNames]  # by role


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """`outer` has the embedding and the head. `layers` are in order, under the numbers that the file gives them."""

    outer: Modules
    layers: dict[tuple[int, ...], Modules]
    ignored: list[str]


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
        if match is None or match["role"] not in _ROLES:
            if module in _ROLES:
                raise InputError(f"In the names, the module comes first and its role second: {target}={module}.")
            raise InputError(
                f"The names give {module} the unknown role {target!r}. {suggest(target, _ROLES)} "
                "A role may go on with a layer's number, and then with .bias or .T, as in left.0.bias."
            )
        if match["layer"] and match["role"] in (*_OUTER_ROLES, _IGNORE):
            raise InputError(f"The role {match['role']} belongs to no layer. Write {module}={match['role']}.")


def arrange(tensors: Collection[str], names: Mapping[str, str]) -> Arrangement:
    found = _roles_of(tensors, names)
    _refuse_unknown([tensor for tensor, role in found.items() if role is None])
    roles = {tensor: role for tensor, role in found.items() if role is not None and role.name != _IGNORE}
    inner = {tensor: role for tensor, role in roles.items() if role.name not in _OUTER_ROLES}
    if not inner:
        raise InputError(f"It has no bilinear layer. Name its two factors, as in {_example(w1='left', w2='right')}.")
    _require_an_order(inner)

    numbers = sorted({role.layer for role in inner.values()})
    if len(numbers) > MOST_LAYERS:
        raise InputError(f"It has {len(numbers):,} layers, and the limit is {MOST_LAYERS}. Is it the right file?")

    layers = {}
    for number in numbers:
        layers[number] = _modules({tensor: role for tensor, role in inner.items() if role.layer == number})
        _require_two_factors(layers[number])
    outer = _modules({tensor: role for tensor, role in roles.items() if role.name in _OUTER_ROLES})
    if not names and len(outer) < len(_OUTER_ROLES) and any("both" in layer for layer in layers.values()):
        raise InputError(
            f"It lacks an embedding or a head, so {next(iter(inner))} may be an ordinary linear layer. If each block "
            f"holds left rows and then right rows, say so with {_example(**{'blocks.*': 'both'})}."
        )
    return Arrangement(outer, layers, [tensor for tensor in tensors if tensor not in roles])


def obstacle(tensors: Collection[str]) -> str | None:
    """Why these are not all the tensors of a classifier under common names, and no others. None if they are."""
    try:
        arrange(tensors, {})
    except InputError as error:
        return str(error)
    return None


def refuse_gaps(arrangement: Arrangement) -> None:
    """A skipped number is a module without weights: dropout, which changes nothing, or an activation function."""
    for first, second in itertools.pairwise(arrangement.layers):
        if first[:-1] == second[:-1] and second[-1] > first[-1] + 1:
            numbered = {
                _module_of(linear.weight): f"{role}.{index}{'.T' * linear.transposed}"
                for index, layer in enumerate(arrangement.layers.values())
                for role, linear in layer.items()
            }
            raise InputError(
                f"Layer {second[-1]} follows layer {first[-1]}, and the weights do not show what lay between them. "
                "An activation function there is no polynomial. If it was only dropout, number the layers in a row, "
                f"as in {_example(**numbered)}."
            )


def listed(tensors: list[str]) -> str:
    more = len(tensors) - _MOST_LISTED
    return ", ".join(tensors[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def _roles_of(tensors: Collection[str], names: Mapping[str, str]) -> dict[str, _Role | None]:
    """Each tensor's role, or None. The user's names come before the common ones, and the longer before the shorter."""
    roles = {tensor: _common_role(tensor, tensors) for tensor in tensors}
    for key in sorted(names, key=lambda key: len(_ANY_NUMBER.sub("", key.removesuffix(".weight")))):
        roles.update(_mapped_roles(tensors, key, names[key]))
    return roles


def _module_of(tensor: str) -> str:
    """A bare parameter counts as a module of its own."""
    return re.sub(r"\.(weight|bias)$", "", tensor)


def _common_role(tensor: str, tensors: Collection[str]) -> _Role | None:
    """Only of Linear layers, since a bare parameter may be [in, out] as well as [out, in]."""
    for role, spellings in _COMMON.items():
        pattern = rf"(.*\.)?({spellings})([._]?\d+)?\.(?P<part>weight|bias)"
        if match := re.fullmatch(pattern, tensor, re.IGNORECASE):
            layer = _numbers(tensor)
            if role not in _OUTER_ROLES:
                return _Role(role, match["part"].lower(), layer, _series(_module_of(tensor)))
            # A numbered one may be part of a block, unless the number is that of a wrapper around the whole net.
            wrapper = match[1]
            if not layer or (wrapper and not match[3] and all(other.startswith(wrapper) for other in tensors)):
                return _Role(role, match["part"].lower())
    return None


def _mapped_roles(tensors: Collection[str], key: str, target: str) -> dict[str, _Role]:
    parts = _TARGET.fullmatch(target)
    assert parts is not None
    role = parts["role"]
    roles = {}
    for tensor, numbers in _matches(tensors, key, any_part=role == _IGNORE).items():
        part = "bias" if "bias" in (parts["part"], tensor.rpartition(".")[2]) else "weight"
        found = _Role(role, part, transposed=parts["part"] == "T")
        if parts["layer"]:
            found = found._replace(layer=(int(parts["layer"]),))
        elif role not in _OUTER_ROLES:
            found = found._replace(layer=numbers, series=_series(_module_of(tensor)))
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
    modules = dict.fromkeys(map(_module_of, tensors))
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


def _refuse_unknown(tensors: list[str]) -> None:
    if norms := [tensor for tensor in tensors if _NORM.search(tensor)]:
        module = _key(norms[0].rpartition(".")[0] or norms[0])
        raise InputError(
            f"By their names, these belong to a norm layer: {listed(norms)}. A bilinear classifier has none, and "
            "a LayerNorm or RMSNorm is no polynomial. Train the net without it, or fold a BatchNorm into the linear "
            "layer beside it. If it is something else, give its role, or leave out what the net does not use, "
            f"as in {_example(**{module: _IGNORE})}."
        )
    if tensors:
        modules = list(dict.fromkeys(_key(_module_of(tensor)) for tensor in tensors))
        raise InputError(
            f"The role of these modules is unknown: {listed(modules)}. Map each one to embed, left, right, down or "
            f"head, to both if it holds the left rows and then the right, or to {_IGNORE} if the net does not use it. "
            f"The form is {_example(**{modules[0]: 'ROLE'})}, and * stands for a layer's number."
        )


def _require_an_order(roles: dict[str, _Role]) -> None:
    """Numbers order the layers only if they count in one series: encoder.1 may come before decoder.0, or after."""
    first, first_role = next(iter(roles.items()))
    series: dict[tuple[str, str], str] = {}
    for tensor, role in roles.items():
        if len(role.layer) != len(first_role.layer):
            raise _unordered(first, tensor, roles)
        if role.series is not None:
            earlier = series.setdefault((role.name, role.part), tensor)
            if roles[earlier].series != role.series:
                raise _unordered(earlier, tensor, roles)


def _unordered(first: str, second: str, roles: dict[str, _Role]) -> InputError:
    numbered = {_module_of(tensor): f"{roles[tensor].name}.{layer}" for layer, tensor in enumerate((first, second))}
    return InputError(
        f"The names do not show which layers {first} and {second} belong to. "
        f"Give each module its layer's number, as in {_example(**numbered)}."
    )


def _modules(roles: dict[str, _Role]) -> Modules:
    tensors: dict[tuple[str, str], str] = {}
    for tensor, role in roles.items():
        earlier = tensors.setdefault((role.name, role.part), tensor)
        if earlier != tensor:
            other = _IGNORE if role.name in _OUTER_ROLES else f"{role.name}.1"
            raise InputError(
                f"Both {earlier} and {tensor} would be the {role.name} {role.part}. "
                f"Give one of them another role or layer, as in {_example(**{_module_of(tensor): other})}."
            )
    for (name, _), tensor in tensors.items():
        if (name, "weight") not in tensors:
            raise InputError(f"{tensor} is the {name} bias, but its matrix is missing. Save the whole state dict.")
    return {
        name: LinearNames(tensor, tensors.get((name, "bias")), roles[tensor].transposed)
        for (name, part), tensor in tensors.items()
        if part == "weight"
    }


def _require_two_factors(layer: Modules) -> None:
    if layer.keys() - {"down"} not in ({"left", "right"}, {"both"}):
        held = ", ".join(f"{linear.weight} as {role}" for role, linear in layer.items())
        raise InputError(
            f"A layer needs a left and a right matrix, or one with both, but this one has {held}. Map the modules "
            f"of a layer to the same number, as in {_example(w1='left.0', w2='right.0')}."
        )


def _key(module: str) -> str:
    """One key for the same module of every layer."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", module)


def _example(**names: str) -> str:
    typed = " ".join(f"'{key}={role}'" if "*" in key else f"{key}={role}" for key, role in names.items())
    return f"--names {typed} (in Python, names={names})"
