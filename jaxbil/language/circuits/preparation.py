"""What `jaxbil circuits` needs before its pipeline: its inputs loaded and checked, and any fit or SAEs made."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxbil.errors import ConfigError
from jaxbil.language.circuits.attributed import Attributed, require_same_model
from jaxbil.language.circuits.columns import checked_ranks
from jaxbil.language.circuits.config import CircuitsConfig
from jaxbil.language.circuits.memory import Sizes, checked_budget
from jaxbil.language.circuits.outputs import Directions, directions_of, load_directions
from jaxbil.language.circuits.positions import Positions, positions_of
from jaxbil.language.circuits.request import Request, checked_request
from jaxbil.language.circuits.site import Site, checked_sides
from jaxbil.language.circuits.text import AnalysedText, analysed_text
from jaxbil.language.model.fingerprints import model_fingerprints
from jaxbil.language.model.loading import load_for_a_run
from jaxbil.language.model.transformer import Transformer, checked_layer, parts_of, why_not_quadratic
from jaxbil.language.passes import ForwardPass, checked_context
from jaxbil.language.quadratic import fitting
from jaxbil.language.quadratic.fit import KEPT_TOKENS_PER_INPUT, QuadraticFit, text_of
from jaxbil.language.quadratic.stored import fit_in_stages, load_on_the_lead
from jaxbil.language.saes.loading import load_sae_for
from jaxbil.language.saes.sae import SAE, is_large, within_budget
from jaxbil.language.saes.training import SAETrainer
from jaxbil.language.text.documents import Distinct, TextSample, draw, template_fingerprints
from jaxbil.language.text.files import documents, text_files
from jaxbil.language.text.tokens import FrameWatch
from jaxbil.language.words import Logit
from jaxbil.runtime import devices
from jaxbil.storage.folder import RunFolder
from jaxbil.storage.identity import fingerprint
from jaxbil.storage.workspace import Workspace

_SAES_STAGE = "saes"
_DIRECTION_KEYS = ("attribution", "tokens", "neurons", "directions")


@dataclasses.dataclass(frozen=True)
class Sides:
    """The outputs and the input SAE that a config names.

    `outputs` is None while the SAEs are still to be trained. `features` is their number.
    """

    outputs: SAE | Directions | None
    sae_in: SAE | None
    features: int
    fingerprints: dict[str, str | None]
    logits: tuple[Logit, ...] = ()


@dataclasses.dataclass(frozen=True)
class Training:
    """A fit is `stored` already, or is made on `for_fit`. With neither, the MLP is bilinear and needs none."""

    context: int
    stored: QuadraticFit | None
    for_fit: TextSample | None
    for_saes: TextSample | None

    @property
    def has_fit(self) -> bool:
        return self.stored is not None or self.for_fit is not None

    @property
    def hashes(self) -> np.ndarray:
        """Of the documents that the analysis must leave out."""
        seen = [self.for_fit, self.for_saes, None if self.stored is None else text_of(self.stored)]
        return np.concatenate([np.zeros(0, np.int64), *(one.hashes for one in seen if one is not None)])

    def fingerprints(self) -> dict[str, str]:
        found = {}
        if self.stored is not None:
            found["fit_fingerprint"] = fingerprint({"right": self.stored.form.right, "out": self.stored.form.out})
        if self.for_fit is not None or self.for_saes is not None:
            found["train_text_fingerprint"] = fingerprint({"hashes": self.hashes})
        return found


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inputs:
    """`memory_budget` is what the eigensolvers may use beside the weights."""

    lm: Transformer
    layer: int
    sides: Sides
    positions: Positions
    training: Training
    ranks: tuple[int, ...]
    request: Request
    text: AnalysedText
    data_facts: dict[str, Any]
    fingerprints: dict[str, Any]
    memory_budget: int


def prepare(config: CircuitsConfig, workspace: Workspace, attributed: Attributed | None) -> Inputs:
    """Makes every check that can refuse the run, the quick ones first, and writes nothing."""
    _check_without_model(config)
    lm = load_for_a_run(
        config.model,
        workspace.memory_budget,
        config.scale_attn,
        tokenizer=config.tokenizer,
        mixed_precision=config.mixed_precision,
    )
    layer = checked_layer(lm, config.layer)
    of_model = model_fingerprints(lm)
    if attributed is not None:
        require_same_model(attributed, of_model)
    sides = _load_sides(lm, layer, config, workspace.memory_budget)
    positions = positions_of(config.positions, sides.logits, lm.tokenizer)
    ranks = checked_ranks(config.ranks, lm.config.d_model)
    request = checked_request(lm, layer, sides.features, config)
    training = _plan_training(lm, layer, config, workspace)
    saes = _sae_weights(sides, lm.config.d_model, workspace.memory_budget)
    sizes = Sizes(parts_of(lm), saes, sides.features, ranks, training.context, training.has_fit, config.has_directions)
    budget = checked_budget(sizes, workspace.memory_budget)
    frames = FrameWatch(lm.tokenizer)
    distinct = Distinct(lm.tokenizer, training.context, seen=training.hashes)
    corpus = config.corpus(config.dataset)
    text, data_facts = analysed_text(lambda: documents(corpus), corpus.name, distinct, config.documents, frames.watch)
    fingerprints = {
        "data_fingerprint": data_facts["fingerprint"],
        **of_model,
        **template_fingerprints(distinct.census, lm.tokenizer),
        **sides.fingerprints,
        **training.fingerprints(),
        **({} if attributed is None else {"attribution_fingerprint": attributed.config["prompts_fingerprint"]}),
        # Format 1 counted such a token twice, so its stages must not be reused for this text.
        **({"text_spells_bos_or_eos": True} if frames.seen else {}),
    }
    return Inputs(
        lm=lm,
        layer=layer,
        sides=sides,
        positions=positions,
        training=training,
        ranks=ranks,
        request=request,
        text=text.shuffled() if config.has_directions else text,
        data_facts=data_facts,
        fingerprints=fingerprints,
        memory_budget=budget,
    )


def trained_site(config: CircuitsConfig, inputs: Inputs, workspace: Workspace) -> Site:
    """Trains the SAEs and makes the fit, where the run has to. Each is a stage."""
    lm, layer, sides, plan = inputs.lm, inputs.layer, inputs.sides, inputs.training
    outputs = sides.outputs
    sae_in = sides.sae_in
    if plan.for_saes is not None:
        trainer = SAETrainer(config, lm.config.d_model, plan.for_saes.tokens)
        trainer.run(
            lm,
            layer,
            plan.for_saes,
            workspace.stages / _SAES_STAGE,
            workspace.folder.models,
            memory_budget=workspace.memory_budget,
            progress=workspace.progress,
        )
        saes = trainer.saved(workspace.folder.models)
        outputs = within_budget(saes.sae_out, workspace.memory_budget)
        sae_in = within_budget(saes.sae_in, workspace.memory_budget)
    assert outputs is not None
    fit = plan.stored
    forward = ForwardPass(lm, keep=layer)
    if plan.for_fit is not None:
        fit = fit_in_stages(workspace, lm, [layer], plan.for_fit, forward)[layer]
    return Site(lm, layer, outputs, sae_in, config.point_in, fit=fit, context=plan.context, forward=forward)


def _check_without_model(config: CircuitsConfig) -> None:
    """These come before a long download."""
    if not config.dataset:
        raise ConfigError("Give the text to analyse, as in --text tinystories, or --config.dataset=tinystories.")
    kinds = {
        "--sae-out": config.sae_out is not None,
        "--train-saes": config.train_saes,
        f"--{next(filter(config.model_dump().get, _DIRECTION_KEYS), '')}": config.has_directions,
    }
    chosen = [flag for flag, given in kinds.items() if given]
    if not chosen:
        raise ConfigError(
            'Say what to explain: --tokens " not", --neurons N, --attribution DIR, --directions FILE, --sae-out SAE '
            "or --train-saes."
        )
    if len(chosen) > 1:
        raise ConfigError(f"{' and '.join(chosen)} are different kinds of output. Give one of them in each run.")
    if config.train_saes and (config.sae_in or config.point_in):
        raise ConfigError("--train-saes trains the input SAE too. Leave out --sae-in and --point-in.")
    if config.has_directions and config.prompts:
        raise ConfigError("--prompts searches an SAE's features, and this run has none. Leave it and --against out.")
    for text in filter(None, (config.dataset, config.train_text)):
        text_files(config.corpus(text))


def _load_sides(lm: Transformer, layer: int, config: CircuitsConfig, memory_budget: float | None) -> Sides:
    width = lm.config.d_model
    if config.train_saes:
        return Sides(None, None, config.sae_expansion * width, {})
    outputs: SAE | Directions
    if config.sae_out is None:
        directions = None if config.directions is None else load_directions(config.directions, width)
        outputs = directions_of(lm, layer, config.tokens, config.neurons, directions)
    else:
        outputs = within_budget(load_sae_for(config.sae_out, layer, "mlp-out"), memory_budget)
    sae_in = None
    if config.sae_in is not None:
        sae_in = within_budget(load_sae_for(config.sae_in, layer, config.point_in or "mlp-in"), memory_budget)
    checked, inputs = checked_sides(lm, layer, outputs, sae_in, config.point_in)
    fingerprints = {**checked.fingerprints(), "sae_in_fingerprint": None if inputs is None else inputs.fingerprint}
    return Sides(outputs, sae_in, len(checked.readout), fingerprints, checked.logits)


def _sae_weights(sides: Sides, width: int, memory_budget: float | None) -> list[dict[str, Any]]:
    """Of each SAE. Those that are still to be trained give the placed shapes of their matrices."""
    if sides.outputs is not None:
        return [sae.weights() for sae in (sides.outputs, sides.sae_in) if isinstance(sae, SAE)]
    matrix = jax.ShapeDtypeStruct((sides.features, width), "float32")
    if is_large({"encoder": matrix, "decoder": matrix}, memory_budget):
        spec = devices.spec_of(matrix.shape, jax.local_device_count())
        matrix = matrix.update(sharding=NamedSharding(devices.local_mesh(), spec))
    return 2 * [{"encoder": matrix, "decoder": matrix}]


def _plan_training(lm: Transformer, layer: int, config: CircuitsConfig, workspace: Workspace) -> Training:
    """Choose the documents, and refuse too few of them."""
    stored = _stored_fit(lm, layer, config, workspace)
    context = checked_context(lm, config.context) if stored is None else text_of(stored).context
    is_exact = config.sae_out is not None and why_not_quadratic(lm, layer) is None
    fit_tokens = 0
    if stored is None and not is_exact:
        usual = fitting.usual_tokens(parts_of(lm).block(layer).mlp)
        # A direction's pairs are chosen on the tokens that a fit keeps, and more would hardly improve the fit.
        for_pairs = max(KEPT_TOKENS_PER_INPUT * lm.config.d_model, usual // 4)
        fit_tokens = config.fit_tokens or (for_pairs if config.has_directions else usual)
    sae_tokens = config.sae_tokens if config.train_saes else 0
    if not fit_tokens and not sae_tokens:
        if config.train_text or config.fit_tokens:
            raise ConfigError("This run fits and trains nothing. Leave out --train-text and --fit-tokens.")
        return Training(context, stored, None, None)

    sample = _set_aside(lm, config, context, max(fit_tokens, sae_tokens))
    for_fit = sample.split(fit_tokens)[0] if fit_tokens else None
    if for_fit is not None:
        more_text = "Give more text." if config.train_text else "Half of --text is used: give more, or --train-text."
        remedy = more_text if sample.tokens < fit_tokens else "Raise --fit-tokens."
        fitting.check_fit(lm, [layer], for_fit, remedy, workspace.memory_budget)
    for_saes = sample.split(sae_tokens)[0] if sae_tokens else None
    if for_saes is not None:
        SAETrainer(config, lm.config.d_model, for_saes.tokens).check(workspace.stages / _SAES_STAGE)
    return Training(context, stored, for_fit, for_saes)


def _stored_fit(lm: Transformer, layer: int, config: CircuitsConfig, workspace: Workspace) -> QuadraticFit | None:
    if config.fit is None:
        return None
    if RunFolder(config.fit).path.resolve() == workspace.path.resolve():
        raise ConfigError(f"This run would replace {config.fit}, whose fit it reads. Choose another folder with --out.")
    if config.fit_tokens:
        raise ConfigError("--fit names a finished fit, which --fit-tokens cannot change. Leave one of them out.")
    fit = load_on_the_lead(config.fit, layer, lm)
    if config.context not in (None, context := text_of(fit).context):
        raise ConfigError(f"The fit in {config.fit} is for a context of {context} tokens. Leave out --context.")
    return fit


def _set_aside(lm: Transformer, config: CircuitsConfig, context: int, tokens: int) -> TextSample:
    """That many tokens from the training text; or without one, from no more than half of the analysed text."""
    if config.train_text is not None:
        return draw(documents(config.corpus(config.train_text)), lm.tokenizer, context, tokens)
    sample = draw(documents(config.corpus(config.dataset)), lm.tokenizer, context, 2 * tokens)
    return sample.split(min(tokens, sample.tokens / 2))[0]
