"""The nets that a config asks for."""

import math
from typing import Any

from jaxbil import sweep
from jaxbil.boolean.formula import Formula
from jaxbil.boolean.study.config import AXES, BooleanConfig
from jaxbil.errors import ConfigError
from jaxbil.sweep.task import Member

GIVEN = "given"  # the family of the user's own formula
MOST_NETS = 20_000

_USUAL_INPUTS = 32
_TWO_INPUTS_A_CLAUSE = ("pairs", "cnf_pairs", "or", "two_level")


def members(config: BooleanConfig) -> list[Member]:
    """A member for each seed and each combination of the axes, with its number of `inputs`."""
    axes: dict[str, Any] = {key: getattr(config, key) for key in AXES}
    axes["seed"] = config.seeds
    inputs = config.inputs
    if config.formula is not None:
        formula = Formula.parse(config.formula)
        axes["family"] = [GIVEN]
        axes["clauses"] = [len(formula.clauses)]
        inputs = inputs or max(1, formula.n_inputs)
    _check_axes(axes)
    if max(config.outputs) > 1 and config.positives != (0.5,):
        raise ConfigError("With several outputs, each is true in half of the rows. Set positives=0.5, or outputs=1.")
    return [{**member, "inputs": inputs or _inputs_of_family(member)} for member in sweep.grid(**axes)]


def _inputs_of_family(member: Member) -> int:
    return 2 * member["clauses"] if member["family"] in _TWO_INPUTS_A_CLAUSE else _USUAL_INPUTS


def _check_axes(axes: dict[str, Any]) -> None:
    allows_several_outputs = set(axes["family"]) <= {"random", "disjoint"} and axes["model"] == ("relu",)
    if max(axes["outputs"]) > 1 and not allows_several_outputs:
        raise ConfigError("Several outputs need model=relu, and the family random or disjoint. Set outputs=1.")
    if "bilinear" in axes["model"] and axes["embedding"] != ("identity",):
        raise ConfigError("A bilinear net learns its own embedding. Set embedding=identity.")

    nets = math.prod(map(len, axes.values()))
    if nets > MOST_NETS:
        factors = ", ".join(f"{len(values):,} of {key}" for key, values in axes.items() if len(values) > 1)
        raise ConfigError(
            f"These values ({factors}) make {nets:,} nets, and a run has at most {MOST_NETS:,}. "
            "Give fewer, or split them over several runs."
        )
