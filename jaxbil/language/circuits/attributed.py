"""A run of `jaxbil attribute` as the source of the layer and the outputs, and its templates as a causal check."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from jaxbil.errors import ConfigError
from jaxbil.language.attribution.record import AttributionRecord, CheckedPrompts
from jaxbil.language.attribution.units import effect_of
from jaxbil.language.circuits.ablation import CONTROL_OF, EIGENPAIRS
from jaxbil.language.circuits.config import CircuitsConfig
from jaxbil.language.circuits.site import Site
from jaxbil.language.intervals import ratio_of_sums
from jaxbil.language.model.block import Edit
from jaxbil.language.model.parts import Head
from jaxbil.language.passes import LOGIT_BATCH_TOKENS
from jaxbil.language.text.tokens import pack
from jaxbil.storage.folder import RunFolder
from jaxbil.study.runs import load_runs

_MOST_TOKENS = 2048  # of the templates under each edit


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


def effect_left(site: Site, prompts: CheckedPrompts, of_pairs: Sequence[Edit]) -> pd.DataFrame:
    """A row for the edit and for each of its controls: the part of the effect that is `left` in the real model.

    `low` and `high` are its 95% interval over the `templates`, whose mean `effect` is the same in every row.
    """
    count = max(1, int(np.searchsorted(np.sum(prompts.tokens >= 0, (1, 2)).cumsum(), _MOST_TOKENS, "right")))
    documents = [row[row >= 0] for row in prompts.tokens[:count].reshape(-1, prompts.tokens.shape[2])]
    rows = pack(documents, max(site.mlp.context, *map(len, documents)))
    variants = [[], *([edit] for edit in of_pairs)]
    finals = [
        [np.asarray(stream.advance(site.points, variant)[0].final()) for variant in variants]
        for batch in site.forward.batches(rows, LOGIT_BATCH_TOKENS)
        for stream in [site.forward.entering(batch, site.layer)]
    ]
    last = [places[-1] for places in rows.by_document(np.arange(rows.tokens.size))]
    x = np.concatenate(finals, 1).reshape(len(variants), -1, site.form.n_inputs)[:, last]
    pairs = prompts.answers[:count].repeat(prompts.tokens.shape[1], 0)
    answers = [np.asarray(_answers(site.forward.parts.head, one, pairs), np.float64) for one in x]
    unedited, *edited = (effect_of(one.reshape(count, -1).T) for one in answers)
    table = pd.DataFrame([ratio_of_sums(one, unedited) for one in edited], columns=["left", "low", "high"])
    table.insert(0, "edit", [EIGENPAIRS, *[CONTROL_OF[EIGENPAIRS]] * (len(edited) - 1)])
    return table.assign(templates=count, effect=unedited.mean())


@jax.jit
def _answers(head: Head, x: Array, pairs: Array) -> Array:
    logits = head(x)
    token, minus = jnp.take_along_axis(logits, pairs, 1).T
    return token - jnp.where(pairs[:, 1] >= 0, minus, logits.mean(1))
