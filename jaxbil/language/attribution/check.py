"""The effect that the real model keeps without some units, with nothing held fixed.

With two slots, each of those units loses the joint part of its output. With one, the first prompt takes their outputs
from the second.
"""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from jaxbil.language.attribution import one_slot
from jaxbil.language.attribution.prompt_sets import Question
from jaxbil.language.attribution.record import divisor
from jaxbil.language.attribution.recording import Passes, Recording, at_the_end
from jaxbil.language.attribution.units import KINDS, Layer, Site, Sublayer, Units, effect_of, last, without_joint
from jaxbil.language.intervals import ratio_of_sums
from jaxbil.runtime import backends

COUNTS = (1, 3, 10, 30, 100, 300)
RANKINGS = ("share", "random", "first slot", "second slot")

FEWEST_DRAWS = 6  # of random units, over all the templates
_MOST_AT_ONCE = 12  # removals


def effects_left(
    passes: Passes, units: Units, questions: Sequence[Question], removals: Sequence[np.ndarray], doing: str
) -> tuple[np.ndarray, np.ndarray]:
    """The answers [prompts, questions], and the effects left [removals, questions].

    A removal has the numbers of its units, as [units] or as [questions, units].
    """
    by_question = [np.broadcast_to(removed, (len(questions), removed.shape[-1])) for removed in removals]

    def measured(recording: Recording) -> np.ndarray:
        members = np.resize(recording.batch.members, len(recording.batch.questions))
        return np.vstack([recording.answers, _left(recording, units, [removed[members] for removed in by_question])])

    found = passes.by_question(questions, measured, doing)
    return found[: -len(removals)], found[-len(removals) :]


def remaining(passes: Passes, units: Units, questions: Sequence[Question], removed: np.ndarray) -> float:
    """NaN if these questions have no effect."""
    answers, left = effects_left(passes, units, questions, [removed], "Checking")
    return float(left.sum() / divisor(effect_of(answers), answers))


def _left(recording: Recording, units: Units, removals: Sequence[np.ndarray]) -> np.ndarray:
    """Several removals run side by side, from the lowest layer that any of them touches."""
    columns = recording.batch.after_all
    prompts = 4 if recording.slots == 2 else 1
    rows = prompts * len(recording.batch.questions) * columns
    at_once = min(math.ceil(backends.current().matmul_columns / rows), _MOST_AT_ONCE)
    lowest = units.table["layer"].to_numpy()[[removed.min() for removed in removals]]
    order = np.argsort(lowest, kind="stable")
    normed = np.empty((prompts, len(removals), *recording.normed.shape[2:]), recording.normed.dtype)
    for start in range(0, len(order), at_once):
        some = np.resize(order[start : start + at_once], at_once)
        masks = np.zeros((at_once, len(recording.batch.questions), len(units)), bool)
        for mask, removal in zip(masks, some.tolist(), strict=True):
            np.put_along_axis(mask, removals[removal], True, 1)
        x = jnp.asarray(last(recording.entering(lowest[some[0]]), columns)[:prompts].repeat(at_once, 1))
        for number in range(lowest[some[0]], len(recording.layers)):
            chosen = [masks[..., units.sites[Site(kind, number)]] for kind in KINDS]
            x = edited_layer(recording.layers[number], x, chosen)
        normed[:, some] = at_the_end(recording.final_norm, x)[1]
    groups = np.split(normed, range(_MOST_AT_ONCE, len(removals), _MOST_AT_ONCE), 1)
    answers = np.hstack([recording.readout.values(group) for group in groups])
    return effect_of(answers) if recording.slots == 2 else recording.answers[1] - answers[0]


@jax.jit
def edited_layer(layer: Layer, x: Array, masks: list[Array]) -> Array:
    """Each mask is [copies, templates, units]. `x` has all four prompts, or the first of two."""

    def write(index: int, sublayer: Sublayer, x: Array) -> Array:
        outputs = sublayer.of_prompts(slice(len(x))).units(sublayer.read(x))
        if len(x) == 4:
            edited = without_joint(outputs)
        else:
            second = sublayer.of_prompts(slice(1, 2))
            edited = second.units(last(second.trace.input, x.shape[-2]))
        chosen = masks[index].repeat(outputs.shape[-1] // sublayer.count, -1)[:, :, None]
        return sublayer.after(sublayer.output(jnp.where(chosen, edited, outputs)))

    return layer.advance(x, write)


def curves(
    passes: Passes, units: Units, chosen: Sequence[Question], checked_on: Sequence[Question], amounts: np.ndarray
) -> pd.DataFrame:
    """The part of the effect that is `left`, from `low` to `high`, by `ranking` and by the number of `units` removed.

    A ranking is its place in `RANKINGS`. `amount` is the sum of the removed units' `amounts` on the `chosen` questions.
    Random units are drawn anew for each template, so that their interval also covers the luck of the draw.
    """
    rankings = {"share": units.ranked(amounts)}
    if len(chosen[0].template.words) == 2:
        rankings |= dict(zip(RANKINGS[2:], map(units.ranked, _by_one_slot(passes, units, chosen)), strict=True))
    rng = np.random.default_rng(0)
    draws = math.ceil(FEWEST_DRAWS / len(checked_on))
    removals: dict[tuple[str, int], list[np.ndarray]] = {}
    for count in (count for count in COUNTS if 2 * count <= len(rankings["share"])):
        removals |= {(name, count): [ranked[:count]] for name, ranked in rankings.items()}
        removals["random", count] = list(_like(rankings["share"][:count], units, rng, (draws, len(checked_on))))
    answers, left = effects_left(passes, units, checked_on, [*itertools.chain(*removals.values())], "Checking")
    effects = effect_of(answers)
    if np.isnan(divisor(effects, answers)):
        effects = np.full_like(effects, np.nan)
    rows = []
    for (name, count), removed in removals.items():
        its_own, left = left[: len(removed)], left[len(removed) :]
        interval = ratio_of_sums(its_own.mean(0), effects)
        rows.append((RANKINGS.index(name), count, *interval, amounts[np.array(removed)].sum(-1).mean()))
    return pd.DataFrame(sorted(rows), columns=["ranking", "units", "left", "low", "high", "amount"])


def _by_one_slot(passes: Passes, units: Units, questions: Sequence[Question]) -> np.ndarray:
    """[slots, units]: how much each unit carries of one slot alone.

    It is a mean of sizes over the four prompts, since an interaction gives a slot opposite effects that would cancel.
    """
    found = passes.over(questions, lambda one: units.joined(one_slot.of_each_slot(one)), "Each slot alone")
    return np.abs(sum(amounts for _, amounts in found)).mean(1)


def _like(leaders: np.ndarray, units: Units, rng: np.random.Generator, draws: tuple[int, ...]) -> np.ndarray:
    """[*draws, leaders]: as many other units of each kind and layer. What a layer lacks comes from the nearest ones."""
    others = units.table[units.table["kind"].isin(KINDS)].drop(index=leaders)
    drawn = np.empty((math.prod(draws), 0), int)
    lacking = []
    for site, count in units.table.loc[leaders, ["kind", "layer"]].value_counts(sort=False).items():
        pool = others.index.intersection(range(len(units))[units.sites[site]]).to_numpy()
        drawn = np.hstack([drawn, pool[np.argsort(rng.random((len(drawn), len(pool))))[:, :count]]])
        lacking += [site] * (count - len(pool))
    for kind, layer in lacking:
        distance = (others["layer"] - layer).abs() + len(units) * (others["kind"] != kind)
        pool = distance.nsmallest(len(leaders), keep="all")
        is_taken = (pool.index.to_numpy()[:, None] == drawn[:, None]).any(-1)
        costs = np.where(is_taken, np.inf, pool.to_numpy() + rng.random(is_taken.shape))
        drawn = np.column_stack([drawn, pool.index[costs.argmin(1)]])
    return drawn.reshape(*draws, -1)
