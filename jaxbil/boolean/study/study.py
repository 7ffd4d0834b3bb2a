"""Refusing a sweep that cannot finish, from its sizes alone. docs/boolean.md states the limits."""

from collections.abc import Sequence

from jaxbil.boolean.parsing import MOST_CLAUSES, MOST_VARIABLES
from jaxbil.boolean.study import task
from jaxbil.boolean.study.config import BooleanConfig
from jaxbil.boolean.study.problems import RANDOM_FAMILIES, TEST_EXAMPLES
from jaxbil.errors import ConfigError
from jaxbil.runtime.resources import require_memory
from jaxbil.study.steps import MOST_SHAPES
from jaxbil.sweep.task import Member

_FLOAT_BYTES = 4


def check(config: BooleanConfig, members: Sequence[Member]) -> None:
    for member in members:
        _check_formula_size(member)
    _check_memory(config, members)

    shapes = {tuple(member[key] for key in task.SHAPES) for member in members}
    if len(shapes) > MOST_SHAPES:
        raise ConfigError(
            f"These nets have {len(shapes):,} combinations of {', '.join(task.SHAPES)}, and a run has at most "
            f"{MOST_SHAPES:,}, since each is compiled on its own. Give fewer values, or split them over several runs."
        )
    for shape in shapes:
        task.make_task(config, *shape)  # refuses a bad batch size or embedding


def _check_formula_size(member: Member) -> None:
    """A run stores its formulas as text, so the parser must be able to read them back."""
    clauses = member["clauses"]
    if member["family"] in RANDOM_FAMILIES and clauses > MOST_CLAUSES:
        raise ConfigError(f"clauses is {clauses:,}, and a run's formulas have at most {MOST_CLAUSES:,}. Lower it.")
    if member["inputs"] > MOST_VARIABLES:
        raise ConfigError(
            f"{clauses:,} clauses of the family {member['family']} need {member['inputs']:,} inputs, and a net has at "
            f"most {MOST_VARIABLES:,}. Lower clauses."
        )


def _check_memory(config: BooleanConfig, members: Sequence[Member]) -> None:
    # All data sets are held packed, twice over, while one is being sampled as floats.
    bits = [member["examples"] * (member["inputs"] + 64) for member in members]
    require_memory(sum(bits) / 4 + 40 * max(bits), "Sampling the data", "Lower examples, or train fewer nets at once.")

    # The engine holds each state twice while it saves.
    state_floats = sum(_state_floats(config, member) for member in members)
    require_memory(
        2 * _FLOAT_BYTES * state_floats, "Training the nets", "Lower hidden or epochs, or train fewer nets at once."
    )

    # The training error needs the hidden layer on every row, before and after the ReLU.
    activations = max(max(member["examples"], TEST_EXAMPLES) * member["hidden"] for member in members)
    require_memory(2 * _FLOAT_BYTES * activations, "Measuring the largest net", "Lower hidden or examples.")


def _state_floats(config: BooleanConfig, member: Member) -> int:
    """A lower bound on a net's weights, Adam's two moments, its kept weights and its two loss curves."""
    hidden = member["hidden"]
    square_layers = {"relu": 0, "deep": 1, "bilinear": 2}[member["model"]]
    weights = hidden * member["inputs"] + square_layers * hidden**2
    if member["embedding"] != "identity":
        weights += member["inputs"] ** 2
    kept_copies = config.epochs if config.track_emergence else 0
    return (3 + kept_copies) * weights + 2 * task.parts_per_epoch(config) * config.epochs
