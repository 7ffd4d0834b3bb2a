"""The stages that hold every feature's profile, and the record that is made of them."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
import pandas as pd
from tqdm import tqdm

from jaxbil.language.circuits import held_out
from jaxbil.language.circuits.own_metric import is_centred
from jaxbil.language.circuits.profiles import Profile, Profiler
from jaxbil.language.circuits.profiles_drivers import share
from jaxbil.language.circuits.profiles_firings import NOTHING, Activity
from jaxbil.language.circuits.profiles_logits import Logits, input_logits, output_logits
from jaxbil.language.circuits.record import COVERED_BY_INPUTS, COVERED_BY_PAIRS, InputProfiles, Profiles
from jaxbil.language.circuits.sample import Sample
from jaxbil.language.circuits.site import Site
from jaxbil.language.circuits.stages_blocks import in_blocks
from jaxbil.language.circuits.tally_examples import NO_TOKEN
from jaxbil.language.text.tokens import spellings
from jaxbil.runtime import hosts
from jaxbil.storage.stage import Stage

_BLOCK = 512  # features in a stage; stored runs depend on it


def profiles_in_stages(site: Site, sample: Sample, profiler: Profiler, stages: Stage, progress: bool) -> Profiles:
    features = range(site.form.n_outputs)
    blocks = {}
    with tqdm(desc="Explaining", total=len(features), unit="feature", delay=2, disable=not progress) as bar:

        def compute(starts: Sequence[int]) -> list[Profile]:
            return [profiler.outputs(features[start : start + _BLOCK], bar.update) for start in starts]

        block_stages = {start: stages / f"explained-{start}" for start in features[::_BLOCK]}
        for start, block in in_blocks(Profile, block_stages, compute):
            blocks[start] = block
            bar.update(max(0, sum(len(one.r) for one in blocks.values()) - bar.n))

    def of_inputs() -> InputProfiles:
        return InputProfiles(profiler.inputs(), input_logits(site), sample.input_counts)

    inputs = None
    if site.inputs is not None:
        inputs = hosts.from_lead(lambda: (stages / "input-profiles").once(InputProfiles, of_inputs))
    logits = hosts.from_lead(lambda: (stages / "logits").once(Logits, lambda: output_logits(site)))
    return _self_contained(site, sample, _joined([blocks[start] for start in block_stages]), logits, inputs)


def profile_columns(profiles: Profiles) -> pd.DataFrame:
    """What the profiles add to the table of features."""
    outputs = profiles.outputs
    table = pd.DataFrame(outputs.r, columns=list(held_out.COLUMNS))
    table.insert(0, "held_out_tokens", outputs.halves[:, 1])
    if (drivers := outputs.drivers) is not None:
        rise = np.where(drivers.is_held_out, drivers.rise, np.nan)
        table[COVERED_BY_INPUTS] = share(drivers.input_terms.sum(1), rise)
        table[COVERED_BY_PAIRS] = share(drivers.pair_terms.sum(1), rise)
    return table


def _joined(parts: list[Profile]) -> Profile:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def _self_contained(
    site: Site, sample: Sample, outputs: Profile, logits: Logits, inputs: InputProfiles | None
) -> Profiles:
    """With the passages and the spellings that the profiles name, so that they need neither sample nor tokenizer."""
    activities: list[Activity] = [outputs.activity] if inputs is None else [outputs.activity, inputs.activity]
    views = [outputs.weights, outputs.own]
    shown = _distinct([one.passages for one in activities] + [view.passages for view in views], NOTHING)
    windows = sample.tokens.window[shown]

    named = [windows, logits.tokens, *(view.tokens for view in views)]
    named += [side.tokens for activity in activities for side in (activity.fires_on, activity.fires_after)]
    tokens = _distinct(named if inputs is None else [*named, inputs.logits.tokens], NO_TOKEN)
    words = np.array(spellings(site.lm.tokenizer, tokens), str)
    return Profiles(outputs, logits, inputs, np.array(is_centred(site)), shown, windows, tokens, words)


def _distinct(arrays: list[np.ndarray], without: int) -> np.ndarray:
    numbers = functools.reduce(np.union1d, arrays, np.zeros(0, np.int32))
    return numbers[numbers != without]
