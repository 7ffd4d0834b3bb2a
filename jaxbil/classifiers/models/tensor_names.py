"""A classifier's tensors arranged by role into an embedding, layers and a head, or refused with the reason."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Mapping

from jaxbil.classifiers.models.tensor_names_classifier_names import ENDS, IGNORE, Role, module_of, roles_of
from jaxbil.errors import InputError
from jaxbil.storage.options import MOST_LAYERS

_NORM = re.compile(r"norm|(^|[._])(ln|bn|rms)[\d._]|running_(mean|var)$", re.IGNORECASE)
_MOST_LISTED = 8


@dataclasses.dataclass(frozen=True)
class Linear:
    """The file's names for a matrix and its bias."""

    weight: str
    bias: str | None
    transposed: bool


Modules = dict[str, Linear]  # by role


@dataclasses.dataclass(frozen=True)
class Layout:
    """`layers` are in order, under the numbers that the file gives them."""

    ends: Modules
    layers: dict[tuple[int, ...], Modules]
    ignored: list[str]


def arrange(tensors: Collection[str], names: Mapping[str, str]) -> Layout:
    found = roles_of(tensors, names)
    _refuse_unknown([tensor for tensor, role in found.items() if role is None])
    roles = {tensor: role for tensor, role in found.items() if role is not None and role.name != IGNORE}
    inner = {tensor: role for tensor, role in roles.items() if role.name not in ENDS}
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
    ends = _modules({tensor: role for tensor, role in roles.items() if role.name in ENDS})
    if not names and len(ends) < len(ENDS) and any("both" in layer for layer in layers.values()):
        raise InputError(
            f"It lacks an embedding or a head, so {next(iter(inner))} may be an ordinary linear layer. If each block "
            f"holds left rows and then right rows, say so with {_example(**{'blocks.*': 'both'})}."
        )
    return Layout(ends, layers, [tensor for tensor in tensors if tensor not in roles])


def obstacle(tensors: Collection[str]) -> str | None:
    """Why these are not all the tensors of a classifier under common names, and no others. None if they are."""
    try:
        arrange(tensors, {})
    except InputError as error:
        return str(error)
    return None


def refuse_gaps(layout: Layout) -> None:
    """A skipped number is a module without weights: dropout, which changes nothing, or an activation function."""
    for first, second in itertools.pairwise(layout.layers):
        if first[:-1] == second[:-1] and second[-1] > first[-1] + 1:
            numbered = {
                module_of(linear.weight): f"{role}.{index}{'.T' * linear.transposed}"
                for index, layer in enumerate(layout.layers.values())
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


def _refuse_unknown(tensors: list[str]) -> None:
    if norms := [tensor for tensor in tensors if _NORM.search(tensor)]:
        module = _key(norms[0].rpartition(".")[0] or norms[0])
        raise InputError(
            f"By their names, these belong to a norm layer: {listed(norms)}. A bilinear classifier has none, and "
            "a LayerNorm or RMSNorm is no polynomial. Train the net without it, or fold a BatchNorm into the linear "
            "layer beside it. If it is something else, give its role, or leave out what the net does not use, "
            f"as in {_example(**{module: IGNORE})}."
        )
    if tensors:
        modules = list(dict.fromkeys(_key(module_of(tensor)) for tensor in tensors))
        raise InputError(
            f"The role of these modules is unknown: {listed(modules)}. Map each one to embed, left, right, down or "
            f"head, to both if it holds the left rows and then the right, or to {IGNORE} if the net does not use it. "
            f"The form is {_example(**{modules[0]: 'ROLE'})}, and * stands for a layer's number."
        )


def _require_an_order(roles: dict[str, Role]) -> None:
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


def _unordered(first: str, second: str, roles: dict[str, Role]) -> InputError:
    numbered = {module_of(tensor): f"{roles[tensor].name}.{layer}" for layer, tensor in enumerate((first, second))}
    return InputError(
        f"The names do not show which layers {first} and {second} belong to. "
        f"Give each module its layer's number, as in {_example(**numbered)}."
    )


def _modules(roles: dict[str, Role]) -> Modules:
    tensors: dict[tuple[str, str], str] = {}
    for tensor, role in roles.items():
        earlier = tensors.setdefault((role.name, role.part), tensor)
        if earlier != tensor:
            other = IGNORE if role.name in ENDS else f"{role.name}.1"
            raise InputError(
                f"Both {earlier} and {tensor} would be the {role.name} {role.part}. "
                f"Give one of them another role or layer, as in {_example(**{module_of(tensor): other})}."
            )
    for (name, _), tensor in tensors.items():
        if (name, "weight") not in tensors:
            raise InputError(f"{tensor} is the {name} bias, but its matrix is missing. Save the whole state dict.")
    return {
        name: Linear(tensor, tensors.get((name, "bias")), roles[tensor].transposed)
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
