"""The Boolean study: check the grid of nets, sample their formulas and data, train, measure, and judge the claims."""

import functools
import logging
import math
from collections.abc import Sequence
from typing import Any

from jaxbil import sweep
from jaxbil.boolean.formula import Formula
from jaxbil.boolean.parsing import MOST_CLAUSES, MOST_VARIABLES
from jaxbil.boolean.study import task
from jaxbil.boolean.study.claims import judge
from jaxbil.boolean.study.config import AXES, BooleanConfig
from jaxbil.boolean.study.measure import BooleanRecord, emergence_table, inspected_nets, net_table, untrained_table
from jaxbil.boolean.study.problems import RANDOM_FAMILIES, TEST_EXAMPLES, sample_data
from jaxbil.errors import ConfigError
from jaxbil.runtime.resources import require_memory
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.steps import Findings, Work
from jaxbil.sweep.task import Member

_log = logging.getLogger(__name__)

_GIVEN = "given"  # the family of the user's own formula
_MOST_NETS = 20_000
_USUAL_INPUTS = 32
_TWO_INPUTS_A_CLAUSE = ("pairs", "cnf_pairs", "or", "two_level")
_FLOAT_BYTES = 4


def run(config: BooleanConfig, workspace: Workspace) -> Findings:
    config = config.resolved()
    members = members_of(config)
    _check_limits(config, members)
    data = sample_data(config, members, workspace.progress)

    steps.lock_folder(workspace, config, {"data_fingerprint": data.fingerprint})
    _log.info("%d nets", len(members))
    make_task = functools.partial(task.make_task, config)
    trained = steps.train(
        workspace, make_task, members, None, shapes=task.SHAPES, member_data=data.splits, check_data=True
    )

    table = net_table(config, trained, data, workspace.progress)
    emergence = emergence_table(config, trained, data)
    record = BooleanRecord(inspected_nets(trained, data, table), emergence)
    return Findings(
        table=table,
        models=[task.stored_model(member["model"]) for member in members],
        record=record.by_stored_name(),
        data_facts={"name": "sampled", "fingerprint": data.fingerprint, "test_examples": TEST_EXAMPLES},
        model_facts={"kind": "boolean"},
        claims=judge(config, table, emergence, untrained_table(config, trained, data)),
        work=Work.of(trained),
    )


def members_of(config: BooleanConfig) -> list[Member]:
    """A member for each seed and each combination of the axes, with its number of `inputs`."""
    axes: dict[str, Any] = {key: getattr(config, key) for key in AXES}
    axes["seed"] = config.seeds
    inputs = config.inputs
    if config.formula is not None:
        formula = Formula.parse(config.formula)
        axes["family"] = [_GIVEN]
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
    if nets > _MOST_NETS:
        factors = ", ".join(f"{len(values):,} of {key}" for key, values in axes.items() if len(values) > 1)
        raise ConfigError(
            f"These values ({factors}) make {nets:,} nets, and a run has at most {_MOST_NETS:,}. "
            "Give fewer, or split them over several runs."
        )


def _check_limits(config: BooleanConfig, members: Sequence[Member]) -> None:
    """Refuses a sweep that cannot finish, from its sizes alone. docs/boolean.md states the limits."""
    for member in members:
        _check_formula_size(member)
    _check_memory(config, members)

    for shape in steps.checked_shapes(members, task.SHAPES, "nets"):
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
