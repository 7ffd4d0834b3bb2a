"""The CP study: train each variant and rank beside dense baselines, then compare factors with eigenvectors.

Its defaults and its claims are those of the reproduction study's section 6.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, ClassVar, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from flax import nnx
from jax import Array
from pydantic import Field, NonNegativeFloat, PositiveInt

from jaxbil import sweep
from jaxbil.classifiers.analyses.cp_fit import fit_cp
from jaxbil.classifiers.analyses.eigenvectors import decompose_through, localisation
from jaxbil.classifiers.datasets.assemble import held_out
from jaxbil.classifiers.datasets.dataset import Dataset, Split
from jaxbil.classifiers.datasets.loading import Data
from jaxbil.classifiers.models.cp import CPModel
from jaxbil.classifiers.studies.config import ImageSettings
from jaxbil.classifiers.studies.images import (
    Batch,
    accuracy_on,
    classifier_task,
    data_facts,
    load_examples,
    lock_for_data,
    member_table,
    mlp_task,
    mnist_protocol,
)
from jaxbil.classifiers.studies.models import Models
from jaxbil.classifiers.studies.vision.claims import RANK
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.claims import Claim, Protocol, finished_seeds
from jaxbil.study.config import Axis, Several
from jaxbil.study.models import StoredModel
from jaxbil.study.steps import Findings, Work
from jaxbil.sweep.engine import Trained
from jaxbil.sweep.task import Hyper, Member, Task, Weights
from jaxbil.tensor.bilinear_mlp import BilinearMLP
from jaxbil.tensor.decomposition import Solve
from jaxbil.tensor.interaction import Interaction
from jaxbil.tensor.spectrum import effective_rank, with_fixed_signs

# Adam moves a weight by about the learning rate a step: at most 1.5 over the dense protocol. A gate must travel 8
# to close and a scale 0.95 to be cut, so under a penalty they take steps this many times as long.
_STEP_FACTORS = {"gate": 30.0, "lambda": 5.0}

PICTURED = 5  # eigenvectors and factors a class, as in the reproduction study's Figure 22
_FITTED_RANKS = (16, 32, 64)

# Table 13: accuracy in per cent and effective rank, by variant and rank.
PUBLISHED = {
    "fixed": {32: (90.63, 3.42), 64: (91.05, 3.45), 128: (91.48, 3.65), 256: (91.89, 3.74)},
    "lambda": {32: (92.67, 9.07), 64: (93.04, 11.57), 128: (93.34, 14.92), 256: (93.80, 17.50)},
    "gated": {32: (92.72, 8.76), 64: (93.05, 11.69), 128: (93.31, 14.83), 256: (93.79, 17.35)},
}


class CPConfig(ImageSettings):
    """A CP model is trained for each variant, rank, penalty, noise, weight decay and seed.

    Attributes:
        full_batch: an epoch of a CP model is one step on all the data. Otherwise it uses `batch_size`.
        dense: a dense baseline is trained with each of these weight decays, always in batches.
        validation: the share of the training data to hold out, on which the best model is chosen.
    """

    GROWING = ("seeds", "variants", "ranks", "penalty", "noise", "weight_decay", "dense")

    variants: Axis[Literal["fixed", "lambda", "gated"]] = ("fixed", "lambda", "gated")
    ranks: Axis[PositiveInt] = (32, 64, 128, 256)
    penalty: Axis[NonNegativeFloat] = (0.0,)
    noise: Axis[NonNegativeFloat] = (0.0,)
    weight_decay: Axis[NonNegativeFloat] = (0.1,)
    full_batch: bool = True
    dense: Several[NonNegativeFloat] = (0.0, 1.0)
    validation: float = Field(default=0.0, ge=0, le=0.5)

    def idle_keys(self) -> dict[str, str]:
        idle = {}
        if self.variants == ("fixed",):
            idle["penalty"] = "on the variant fixed, which has no scales or gates to prune. Add lambda or gated"
        if self.full_batch and not self.dense:
            idle["batch_size"] = "with full_batch and no dense baseline. Set full_batch=False"
        return idle


def run(config: CPConfig, workspace: Workspace, data: Data | None = None) -> Findings:
    config, examples = load_examples(config, data)
    training, validation = _hold_out(examples, config.validation)
    members = _members(config)
    task = functools.partial(make_task, config, training)

    lock_for_data(workspace, config, examples)
    trained = steps.train(workspace, task, members, (training.train, training.test), shapes=["variant", "rank"])

    table, record = _measure(trained, examples, validation, workspace)
    return Findings(
        table=table,
        models=[_stored_model(member) for member in members],
        record=record,
        data_facts=data_facts(examples),
        model_facts={"kind": "cp"},
        claims=judge(table, mnist_protocol(config, CPConfig(), examples)),
        work=Work.of(trained),
    )


def _hold_out(data: Dataset, share: float) -> tuple[Dataset, Split | None]:
    """The data without that share of its training examples, and those examples."""
    if not share:
        return data, None
    held = held_out(data.train.y, share, data.name)
    rest = Split(data.train.x[~held], data.train.y[~held])
    return dataclasses.replace(data, train=rest), Split(data.train.x[held], data.train.y[held])


def _members(config: CPConfig) -> list[Member]:
    grid = functools.partial(sweep.grid, seed=config.seeds, learning_rate=[config.learning_rate])
    decays = sorted(set(config.dense))
    members = grid(variant=["dense"], rank=[config.width], penalty=[0.0], noise=[0.0], weight_decay=decays)
    for variant in config.variants:
        penalties = [0.0] if variant == "fixed" else config.penalty
        members += grid(
            variant=[variant],
            rank=config.ranks,
            penalty=penalties,
            noise=config.noise,
            weight_decay=config.weight_decay,
        )
    return members


def make_task(config: CPConfig, data: Dataset, variant: str, rank: int) -> Task:
    """The engine's data is `(train, test)`. A member also has a `penalty`."""
    if variant == "dense":
        return mlp_task(config, data, noisy=False)
    examples, inputs = data.train.x.shape

    def create(rngs: nnx.Rngs) -> CPModel:
        return CPModel(inputs, len(data.classes), rank=rank, width=config.width, variant=variant, rngs=rngs)

    settings = config.replace(batch_size=examples) if config.full_batch else config
    task = classifier_task(settings, examples, create, CPModel.from_weights, noisy=any(config.noise))

    def loss(weights: Weights, batch: Batch, hyper: Hyper) -> Array:
        return task.loss(weights, batch, hyper) + hyper["penalty"] * CPModel.from_weights(weights).penalty()

    def optimizer(hyper: Hyper) -> optax.GradientTransformation:
        def lengthen_steps(updates: Weights, _: Any) -> Weights:
            penalised = hyper["penalty"] > 0
            return {name: step * jnp.where(penalised, _STEP_FACTORS.get(name, 1), 1) for name, step in updates.items()}

        return optax.chain(task.optimizer(hyper), optax.stateless(lengthen_steps))

    return dataclasses.replace(task, loss=loss, optimizer=optimizer)


@dataclasses.dataclass(frozen=True)
class CPRecord:
    """`eigenvectors` and `factors` are [pictured, classes, pictures, pixels]. `fits` needs a dense model."""

    pictured: np.ndarray
    eigenvectors: np.ndarray
    factors: np.ndarray
    fits: pd.DataFrame | None

    STORED_AS: ClassVar = {"pictured": "shown"}


def _stored_model(member: Member) -> StoredModel:
    return StoredModel("bilinear_mlp" if member["variant"] == "dense" else "cp")


class Measured(NamedTuple):
    """What is kept of one model. `row` has its cells of the table."""

    row: dict[str, Any]
    eigenvectors: Any
    factors: np.ndarray


def _rebuild(weights: Weights) -> BilinearMLP | CPModel:
    return (CPModel if "left" in weights else BilinearMLP).from_weights(weights)


def _decomposed(model: BilinearMLP | CPModel, validation: Split | None, solve: Solve) -> tuple[dict[str, Any], Any]:
    """Some cells of the model's row, and its leading eigenvectors."""
    in_embed = model.interaction("embed")
    spectrum, input_ranks = decompose_through(in_embed, model.weights()["embed.weight"], solve)
    row = {
        "effective_rank_embed": jnp.nanmean(effective_rank(solve(in_embed))),
        "effective_rank_input": jnp.nanmean(input_ranks),
    }
    if validation is not None:
        row["validation_hits"] = jnp.sum(model(validation.x).argmax(-1) == validation.y)
    return row, spectrum.vectors[:, np.arange(PICTURED) % spectrum.k]


def _measured(
    models: Models, rows: list[int], data: Dataset, validation: Split | None
) -> Iterator[tuple[int, Measured]]:
    for index, (row, eigenvectors) in models.in_chunks(rows, _decomposed, validation):
        form = models.model(index).interaction()
        factors = _leading_factors(form)
        row["active_factors"] = np.asarray(form.out).any(0).sum()
        row["localisation_eigenvectors"] = np.nanmean(localisation(eigenvectors, data.image_shape))
        row["localisation_factors"] = np.nanmean(localisation(factors, data.image_shape))
        if validation is not None:
            row["validation_accuracy"] = row.pop("validation_hits") / len(validation.y)
        row["parameters"] = sum(weight.size for weight in models.weights[index].values())
        yield index, Measured(row, with_fixed_signs(eigenvectors), factors)


def _measure(
    trained: Trained, data: Dataset, validation: Split | None, workspace: Workspace
) -> tuple[pd.DataFrame, CPRecord]:
    models = Models.of(trained, workspace, rebuild=_rebuild).unless_all_diverged()
    found = models.measured(Measured, lambda new: _measured(models, new, data, validation))
    table = member_table(trained, {index: each.row for index, each in found.items()})
    finished = table[~table["diverged"]]
    dense = finished[finished["variant"] == "dense"]
    factored = finished[finished["variant"] != "dense"]
    score = "accuracy" if validation is None else "validation_accuracy"
    if validation is not None:
        table["chosen"] = table.index.isin(factored.nlargest(1, score).index)
    pictured = [*dense.index[-1:], *factored.groupby("variant", sort=False)[score].idxmax()]
    fits = None
    if len(dense):
        last = (int(dense.index[-1]),)  # has the strongest weight decay
        fits = models.compared("fits", Fits, [last], lambda _: [_fits(models.model(*last), data)])[last].table
    record = CPRecord(
        pictured=np.array(pictured),
        eigenvectors=np.stack([found[index].eigenvectors for index in pictured]),
        factors=np.stack([found[index].factors for index in pictured]),
        fits=fits,
    )
    return table, record


class Fits(NamedTuple):
    table: pd.DataFrame


def _leading_factors(form: Interaction) -> np.ndarray:
    """[classes, 2 * PICTURED, inputs]: the left and right sides of the hidden units that weigh most in each class."""
    sides = np.stack([form.left, form.right], axis=1)
    weights = np.abs(np.asarray(form.out)) * np.linalg.norm(sides, axis=-1).prod(1)
    heaviest = np.argsort(-weights, axis=1)[:, np.arange(PICTURED) % form.n_hidden]
    return sides[heaviest].reshape(form.n_outputs, 2 * PICTURED, -1)


def _fits(model: BilinearMLP, data: Dataset) -> Fits:
    """CP fits to a dense model. Its mean logit changes no prediction, so no factor is spent on it."""
    form = model.interaction()
    form = form.compose(after=np.eye(form.n_outputs) - 1 / form.n_outputs)
    ranks = [rank for rank in _FITTED_RANKS if rank < form.n_hidden] or [max(1, form.n_hidden // 2)]
    fits = [fit_cp(form, rank, restarts=1) for rank in ranks]
    table = pd.DataFrame(
        {
            "rank": fit.n_hidden,
            "error": error,
            "accuracy": accuracy_on(fit, data.test),
            "localisation": np.nanmean(localisation(_leading_factors(fit), data.image_shape)),
        }
        for fit, error in [*fits, (form, 0.0)]
    )
    return Fits(table)


def judge(table: pd.DataFrame, protocol: Protocol) -> list[Claim]:
    dense = protocol.without("penalty", "noise", "weight_decay").select(
        table[table["variant"] == "dense"], {"dense": "weight_decay"}
    )
    factored = protocol.select(table[table["variant"] != "dense"], {"ranks": "rank"})
    rank = factored["rank"].max()
    widest = factored[factored["rank"] == rank]
    # An accuracy is of one variant and rank, so it needs no others.
    published_rank = factored["rank"].where(factored["rank"].isin(PUBLISHED["fixed"])).max()
    accuracies = [
        _accuracy_claim(
            finished_seeds(rows),
            dense,
            str(variant),
            int(published_rank),
            protocol.without("variants", "ranks", "dense"),
        )
        for variant, rows in factored[factored["rank"] == published_rank].groupby("variant", sort=False)
    ]
    fixed = finished_seeds(factored[factored["variant"] == "fixed"])
    others = finished_seeds(factored[factored["variant"] != "fixed"])
    both = finished_seeds(pd.concat([dense, widest]))
    factors = both[both["variant"] != "dense"].groupby("seed")["localisation_factors"].mean()
    eigenvectors = both[both["variant"] == "dense"].groupby("seed")["localisation_eigenvectors"].max()
    return [
        *accuracies,
        protocol.without("variants", "dense").claim(
            fixed,
            label="§6.2",
            statement="Fixed CP stays at a low effective rank, whatever its capacity",
            measure="highest effective rank over the ranks, input basis",
            published=3.74,
            values=fixed.groupby("seed")["effective_rank_input"].max(),
            control="the other CP variants",
            control_values=others.groupby("seed")["effective_rank_input"].max(),
            below=5,
            note="The threshold is jaxbil's.",
        ),
        _rank_against_dense(widest[widest["variant"] != "fixed"], dense, protocol),
        protocol.claim(
            both,
            label="§6.3",
            statement="CP factors are more localised than dense eigenvectors",
            measure=f"localisation of the factors at rank {rank} minus that of the best dense model's eigenvectors",
            values=factors - eigenvectors,
            control="the dense models' eigenvectors",
            above=0,
            note="The reproduction study judges by eye; this measure is jaxbil's.",
        ),
    ]


def _accuracy_claim(rows: pd.DataFrame, dense: pd.DataFrame, variant: str, rank: int, protocol: Protocol) -> Claim:
    published, _ = PUBLISHED[variant][rank]
    return protocol.claim(
        rows,
        label="Table 13",
        statement=f"Accuracy of {variant} CP at rank {rank}",
        measure="test accuracy, %",
        published=published,
        values=100 * rows.groupby("seed")["accuracy"].mean(),
        control="dense models",
        control_values=100 * dense["accuracy"],
        above=round(published - 2, 2),
        below=round(published + 2, 2),
    )


def _rank_against_dense(scaled: pd.DataFrame, dense: pd.DataFrame, protocol: Protocol) -> Claim:
    """`scaled` are the lambda and gated models with the most factors."""
    decayed = dense[(dense["weight_decay"] > 0) & (dense["weight_decay"] == dense["weight_decay"].max())]
    rows = finished_seeds(pd.concat([scaled, decayed]))
    is_dense = rows["variant"] == "dense"
    cp_ranks = rows[~is_dense].groupby("seed")["effective_rank_input"].mean()
    dense_ranks = rows[is_dense].groupby("seed")["effective_rank_input"].mean()
    _, published = PUBLISHED["lambda"][256]
    return protocol.claim(
        rows,
        label="§6.2",
        statement="Lambda and gated CP have nearly as low a rank as dense models with weight decay",
        measure="effective rank with the most factors ÷ the dense model's, input basis",
        published=published / RANK["wd"],
        values=cp_ranks / dense_ranks,
        control="dense models with weight decay",
        below=1.5,
        note="The published dense rank is in the embedding basis, where ranks are higher. The threshold is jaxbil's.",
    )
