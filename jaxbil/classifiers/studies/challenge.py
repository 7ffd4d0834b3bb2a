"""The challenge study: do a model's eigenvectors show the rule that labelled its images?

An image is true if it resembles a target. What is decomposed is the margin: the logit for true, less that for false.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from flax import nnx
from jax import Array
from pydantic import Field, ValidationInfo, field_validator

from jaxbil.classifiers.analyses.eigenvectors import decompose_through, leading
from jaxbil.classifiers.datasets.dataset import Split
from jaxbil.classifiers.datasets.loading import Data
from jaxbil.classifiers.studies.config import Regime, RegimeSettings, members
from jaxbil.classifiers.studies.images import (
    accuracy_on,
    class_number,
    classifier_task,
    load_examples,
    lock_for_data,
    member_table,
    mlp_findings,
    mnist_protocol,
)
from jaxbil.classifiers.studies.images_page import BAND, by_group, chance_cosine, image_page, means_by
from jaxbil.classifiers.studies.models import Models
from jaxbil.errors import ConfigError
from jaxbil.report.drawing import Figure, curves, gallery, legend, tidy
from jaxbil.report.page import Page, Picture, Section, Table
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.claims import Claim, Protocol, finished_seeds
from jaxbil.study.runs import Runs
from jaxbil.study.steps import Findings
from jaxbil.sweep.engine import Trained
from jaxbil.sweep.task import Hyper, Task, Weights
from jaxbil.tensor.bilinear_mlp import BilinearMLP
from jaxbil.tensor.decomposition import Solve
from jaxbil.tensor.spectrum import Spectrum, effective_rank, with_fixed_signs

_PICTURES = ("target", "positive 1", "positive 2", "negative 1", "negative 2", "linear term")
_TRUE_MINUS_FALSE = [[-1.0, 1.0]]
_EIGENVALUES = 30  # that the page plots
_WITH_DECAY = ["wd", "full"]
_WITHOUT_DECAY = ["none", "noise"]


class ChallengeConfig(RegimeSettings):
    """The target is the first training image of the class `target`, and `threshold` the cosine to pass.

    With `clamp`, a noisy training image is cut back to [0, 1], as in the reproduction study's code.
    """

    target: str | int = "1"
    threshold: float = Field(default=0.6, gt=0, lt=1)
    clamp: bool = True

    def idle_keys(self) -> dict[str, str]:
        idle = super().idle_keys()
        if not any(regime.noise for regime in self.regimes.values()):
            idle["clamp"] = "without noise. Add a regime that has some"
        return idle

    @field_validator("layers", "keep")
    @classmethod
    def _left_at_default(cls, value: Any, info: ValidationInfo) -> Any:
        if value != cls.model_fields[str(info.field_name)].default:
            raise ValueError("the challenge task reads the final weights of one layer. Use vision.py for this.")
        return value

    @field_validator("regimes")
    @classmethod
    def _without_axes(cls, regimes: dict[str, Regime]) -> dict[str, Regime]:
        if any(isinstance(value, tuple) for regime in regimes.values() for _, value in regime):
            raise ValueError("the challenge task takes one value for each key of a regime. Give further regimes.")
        return regimes


def run(config: ChallengeConfig, workspace: Workspace, data: Data | None = None) -> Findings:
    config, examples = load_examples(config, data)
    target_class = class_number(examples, "target", config.target)
    target = examples.train.x[np.argmax(examples.train.y == target_class)]
    train, test = (Split(x, challenge_labels(x, target, config.threshold)) for x, _ in (examples.train, examples.test))
    if train.y.all():
        raise ConfigError(f"With a threshold of {config.threshold}, every image counts as similar. Raise it.")
    task = make_task(config, train)

    lock_for_data(workspace, config, examples)
    trained = steps.train(workspace, task, members(config, config.regimes), (train, test))

    table, record = _measure(trained, target, test, config.clamp, workspace)
    # Only the reproduction study's code clamps, and its text does not say so. Either reading follows the paper.
    claims = judge(table, mnist_protocol(config, ChallengeConfig(), examples, "clamp"))
    return mlp_findings(trained, examples, table, record, claims)


def challenge_labels(x: np.ndarray, target: np.ndarray, threshold: float) -> np.ndarray:
    """1 where an image's cosine with the target, or with its complement, is above the threshold."""
    both = np.stack([target, 1 - target])
    norms = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(both, axis=1))
    return (x @ both.T > threshold * norms).any(1).astype(np.int32)


def make_task(config: ChallengeConfig, train: Split) -> Task:
    """The model has biases, the noisy image may be clamped, and the learning rate is constant."""
    examples, inputs = train.x.shape

    def create(rngs: nnx.Rngs) -> BilinearMLP:
        return BilinearMLP(inputs, 2, width=config.width, bias=True, rngs=rngs)

    def rebuild(weights: Weights) -> Callable[[Array], Array]:
        return lambda x: BilinearMLP.from_weights(weights)(x.clip(0, 1) if config.clamp else x)

    def optimizer(hyper: Hyper) -> optax.GradientTransformation:
        return optax.adamw(hyper["learning_rate"], weight_decay=hyper["weight_decay"])

    noisy = any(regime.noise for regime in config.regimes.values())
    return dataclasses.replace(classifier_task(config, examples, create, rebuild, noisy), optimizer=optimizer)


@dataclasses.dataclass(frozen=True)
class ChallengeRecord:
    """`pictures` is [regimes, _PICTURES, pixels], for the first seed of each regime in `pictured`."""

    pictures: np.ndarray
    pictured: np.ndarray
    spectra: pd.DataFrame


class Measured(NamedTuple):
    """What is kept of one model. `row` has its cells of the table."""

    row: dict[str, Any]
    values: np.ndarray
    pictures: np.ndarray


def _measure(
    trained: Trained, target: np.ndarray, test: Split, clamp: bool, workspace: Workspace
) -> tuple[pd.DataFrame, ChallengeRecord]:
    models = Models.of(trained, workspace).unless_all_diverged()
    found = models.measured(Measured, lambda new: _measured(models, new, target, test, clamp))
    spectra = []
    pictures: dict[str, np.ndarray] = {}
    for index, (_, values, its_pictures) in found.items():
        regime = trained.members[index]["regime"]
        spectra.append(pd.DataFrame({"regime": regime, "place": 1 + np.arange(len(values)), "value": values}))
        pictures.setdefault(regime, its_pictures)
    record = ChallengeRecord(
        pictures=np.stack(list(pictures.values())),
        pictured=np.array(list(pictures)),
        spectra=pd.concat(spectra, ignore_index=True),
    )
    return member_table(trained, {index: each.row for index, each in found.items()}), record


def _decomposed(model: BilinearMLP, x: Any, solve: Solve) -> tuple[Spectrum, Array, Array, Array]:
    """The margin's spectrum over the pixels, its ranks in the embedding and over them, and its relative error."""
    form = model.interaction("embed").compose(after=_TRUE_MINUS_FALSE)
    spectrum, input_rank = decompose_through(form, model.embed[...], solve)
    margin = jnp.diff(model(x))
    error = jnp.abs(spectrum(x) - margin).max() / jnp.abs(margin).max()
    return spectrum, effective_rank(solve(form))[0], input_rank[0], error


def _measured(
    models: Models, rows: list[int], target: np.ndarray, test: Split, clamp: bool
) -> Iterator[tuple[int, Measured]]:
    unlike = test.x[(test.y == 0) & test.x.any(1)]
    unlike = unlike / np.linalg.norm(unlike, axis=1, keepdims=True)
    for index, (spectrum, embed_rank, input_rank, error) in models.in_chunks(rows, _decomposed, test.x):
        positive, negative = (with_fixed_signs(leading(spectrum, sign, 2)[1][0]) for sign in (+1, -1))
        row = {
            "majority": max(test.y.mean(), 1 - test.y.mean()),
            "target_cosine": abs(positive[0] @ target) / np.linalg.norm(target),
            "effective_rank_embed": embed_rank,
            "effective_rank_input": input_rank,
            "constant": np.asarray(spectrum.constant)[0],
            "decomposition_error": error,
            "target_cosine_control": np.abs(unlike @ positive[0]).mean() if len(unlike) else np.nan,
            "accuracy_with_noise": _accuracy_with_noise(models.model(index), test, models.table["noise"][index], clamp),
        }
        pictures = np.stack([target, *positive[[0, -1]], *negative[[0, -1]], np.asarray(spectrum.linear)[0]])
        yield index, Measured(row, np.asarray(spectrum.values)[0, :_EIGENVALUES], pictures)


def _accuracy_with_noise(model: BilinearMLP, test: Split, noise: float, clamp: bool) -> float:
    """On test images that are treated as the training images were."""
    x = test.x + noise * np.random.default_rng(0).standard_normal(test.x.shape, np.float32)
    return accuracy_on(model, Split(x.clip(0, 1) if clamp else x, test.y))


def judge(table: pd.DataFrame, protocol: Protocol) -> list[Claim]:
    rows = finished_seeds(table[table["regime"].isin(_WITH_DECAY + _WITHOUT_DECAY)])
    ranks = rows.pivot(index="seed", columns="regime", values="effective_rank_embed")
    with_decay = ranks.reindex(columns=_WITH_DECAY).min(axis=1)
    without_decay = ranks.reindex(columns=_WITHOUT_DECAY).min(axis=1)
    return [
        _resemblance(table, protocol),
        protocol.claim(
            rows,
            label="Fig. 9",
            statement="Weight decay gives the sharpest spectrum",
            measure="lowest effective rank with weight decay ÷ lowest without, embedding basis",
            values=with_decay / without_decay,
            control="models without weight decay",
            below=1,
        ),
    ]


def _resemblance(table: pd.DataFrame, protocol: Protocol) -> Claim:
    """The eigenvectors of a model that has not learnt the task say nothing about how it is solved."""
    full = finished_seeds(table[table["regime"] == "full"])
    learnt = full[full["accuracy"] > full["majority"]]
    note = "The reproduction study judges by eye; the threshold is jaxbil's."
    if len(learnt) < len(full):
        note += (
            f" Left out: {len(full) - len(learnt)} of {len(full)} models, which do no better on clean images than the "
            "commoner answer. See challenge.py:unclamped."
        )
    only_full = dataclasses.replace(protocol, paper=protocol.paper.replace(regimes=["full"]))
    return only_full.claim(
        learnt,
        label="Fig. 8",
        statement="The top eigenvector resembles the target",
        measure="|cos| of the top positive eigenvector and the target, full, input basis",
        values=learnt["target_cosine"],
        control="test images unlike the target",
        control_values=learnt["target_cosine_control"],
        above=0.5,
        note=note,
    )


def make_page(runs: Runs) -> Page:
    record = runs.record(ChallengeRecord)
    table = runs.table
    pictures = record.pictures.reshape(-1, len(_PICTURES), *runs.results["data"]["image_shape"])
    sheet = gallery(pictures, record.pictured, _PICTURES)
    figure = Figure(6.5, 3.5)
    axes = figure.subplots()
    curves(axes, record.spectra.eval("size = abs(value)"), "place", "size", "regime")
    axes.set_yscale("log")
    tidy(axes, "Input basis", "Eigenvalue, by descending size", "|eigenvalue|")
    legend(axes, "Regime")
    about = (
        "The logit of true minus false is the eigenpairs' terms, a linear term and a constant; on the test images they "
        f"add up to the model within {table['decomposition_error'].max():.0e} of its largest value."
    )
    caption = "The reproduction study's Figure 8, in the input basis, for each regime's first seed."
    sections = [
        Section("Decomposition", about, [Picture("eigenvectors", sheet, caption), Table(summary(runs))]),
        Section("Spectra", "The reproduction study's Figure 9.", [Picture("spectra", figure, BAND)]),
    ]
    return image_page(runs, "The challenge task", _opening(runs), sections)


def summary(runs: Runs) -> pd.DataFrame:
    measures = {
        "accuracy": "Accuracy, %",
        "accuracy_with_noise": "With the training noise, %",
        "target_cosine": "|cos| with the target",
        "effective_rank_embed": "Rank (embedding)",
        "effective_rank_input": "Rank (input)",
        "constant": "Constant",
    }
    return by_group(runs.table, {"regime": "Regime"}, measures)


def _opening(runs: Runs) -> list[str]:
    means = means_by(runs.table, "regime").sort_values("target_cosine", ascending=False)
    has_learnt = means["accuracy"] > means["majority"]
    failed = ", ".join(f"“{name}” ({accuracy:.1%})" for name, accuracy in means.loc[~has_learnt, "accuracy"].items())
    caveat = []
    if failed:
        caveat = [f"These regimes do no better than that, so their eigenvectors do not show a solution: {failed}."]
        if runs.config.get("clamp", True) and (means.loc[~has_learnt, "noise"] > 0).any():
            caveat[0] += " Clamping the noise brightens the training images alone; --config.clamp=False turns it off."
    means = means[has_learnt] if has_learnt.any() else means
    best = means.iloc[0]
    worst = means.iloc[-1]
    others = f", down to {worst['target_cosine']:.2f} in “{worst.name}”" if len(means) > 1 else ""
    return [
        f"The top positive eigenvector has a |cos| of {best['target_cosine']:.2f} with the target in regime "
        f"“{best.name}”{others}; a random picture has about {chance_cosine(runs.results['data']):.2f}.",
        f"An image is true if its cosine with the target or its complement is above {runs.config['threshold']}. "
        f"In “{best.name}”, the test accuracy is {best['accuracy']:.1%}; always giving the commoner answer gets "
        f"{best['majority']:.1%}.",
        *caveat,
    ]
