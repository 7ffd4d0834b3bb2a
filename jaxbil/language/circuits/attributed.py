"""A run of `jaxbil attribute` as the source of the layer and the outputs, and its templates as a causal check."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxbil.errors import ConfigError
from jaxbil.language.attribution.answers import Readout
from jaxbil.language.attribution.record import AttributionRecord, CheckedPrompts
from jaxbil.language.attribution.units import effect_of
from jaxbil.language.circuits.ablation import CONTROL_OF, EIGENPAIRS
from jaxbil.language.circuits.config import CircuitsConfig
from jaxbil.language.circuits.site import Site
from jaxbil.language.intervals import ratio_of_sums
from jaxbil.language.model.block import Edit
from jaxbil.language.passes import LOGIT_BATCH_TOKENS
from jaxbil.language.text.tokens import pack
from jaxbil.language.words import Logit
from jaxbil.storage.folder import RunFolder
from jaxbil.study.runs import load_runs

_log = logging.getLogger(__name__)

OUTPUT, ANSWER = "output", "answer"

_MOST_TOKENS = 1536  # of the templates under each edit


class Attributed(NamedTuple):
    """`config` is the attribution's own."""

    config: dict
    record: AttributionRecord


def with_attribution(config: CircuitsConfig, out: RunFolder) -> tuple[CircuitsConfig, Attributed | None]:
    """The config with its layer and its outputs, and the attribution that it names."""
    if config.attribution is None:
        if config.layer is None:
            raise ConfigError("Give the --layer to analyse, or an --attribution run that has found one.")
        return config, None
    if RunFolder(config.attribution).path.resolve() == out.final_path.resolve():
        raise ConfigError(f"This run would replace the attribution in {config.attribution}. Choose another --out.")
    runs = load_runs(config.attribution)
    if runs.results["experiment"] != "attribution":
        raise ConfigError(f"{runs.path} holds no attribution. Give the --out folder of `jaxbil attribute`.")
    found = Attributed(runs.config, runs.record(AttributionRecord))
    if found.record.has_effect and found.record.checked is None and config.ablations:
        _log.warning("%s kept no templates on which to test the pairs. For that test, attribute anew.", runs.path)
    if config.layer is not None and (config.tokens or config.neurons or config.directions):
        return config, found
    if config.neurons:
        raise ConfigError("A neuron's number means nothing without its layer. Add --layer, or leave --neurons out.")
    if (neurons := found.record.neurons_to_explain(config.layer)).empty:
        where = "" if config.layer is None else f" of layer {config.layer}"
        raise ConfigError(
            f"No neuron{where} has a share of the effect in {runs.path}. Choose --layer and the outputs yourself."
        )
    has_outputs = bool(config.tokens or config.directions)
    indices = () if has_outputs else neurons["index"].tolist()
    return config.replace(layer=int(neurons["layer"].iloc[0]), neurons=indices), found


def require_same_model(found: Attributed, fingerprints: dict) -> None:
    if any(found.config[key] != fingerprints[key] for key in ("weights_fingerprint", "tokenizer_fingerprint")):
        raise ConfigError(
            f"That attribution is of {found.config['model']}, whose weights or tokenizer differ. Give that model."
        )


def effect_left(site: Site, feature: int, prompts: CheckedPrompts, of_pairs: Sequence[Edit]) -> pd.DataFrame:
    """By `measure` and `edit`: the part of its mean `effect` over the `templates` that is `left` in the real model.

    The measures are the answer, and the output summed over a prompt. `low` and `high` are a 95% interval.
    """
    count = max(1, int(np.searchsorted(np.sum(prompts.tokens >= 0, (1, 2)).cumsum(), _MOST_TOKENS, "right")))
    documents = [row[row >= 0] for row in prompts.tokens[:count].reshape(-1, prompts.tokens.shape[2])]
    rows = pack(documents, max(site.mlp.context, *map(len, documents)))
    places = rows.by_document(np.arange(rows.tokens.size))
    answers = [Logit(token, None if minus < 0 else minus) for token, minus in prompts.answers[:count].tolist()]
    readout = Readout(site.lm, answers)
    streams = [site.forward.entering(batch, site.layer) for batch in site.forward.batches(rows, LOGIT_BATCH_TOKENS)]

    def measured(variant: Sequence[Edit]) -> dict[str, np.ndarray]:
        """Each template's effect."""
        outputs, finals = [], []
        for stream in streams:
            edited, values = stream.advance(site.points, variant)
            outputs.append(site.outputs.activation(dict(zip(site.points, values, strict=True)), feature))
            finals.append(np.asarray(edited.final()))
        output = np.concatenate(outputs, dtype=np.float64).ravel()
        sums = np.reshape([output[some[1:]].sum() for some in places], (count, -1))
        last = np.concatenate(finals).reshape(len(output), -1)[[some[-1] for some in places]]
        normed = site.forward.parts.head.norm(jnp.asarray(last.reshape(*sums.shape, -1).swapaxes(0, 1)))
        return {OUTPUT: effect_of(sums.T), ANSWER: effect_of(readout.values(normed))}

    before = measured([])
    names = [EIGENPAIRS, *[CONTROL_OF[EIGENPAIRS]] * (len(of_pairs) - 1)]
    found = [
        (measure, name, before[measure].mean(), *ratio_of_sums(after, before[measure]))
        for name, edit in zip(names, of_pairs, strict=True)
        for measure, after in measured([edit]).items()
    ]
    return pd.DataFrame(found, columns=["measure", "edit", "effect", "left", "low", "high"]).assign(templates=count)
