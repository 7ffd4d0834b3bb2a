"""The mask study: adversarial masks from each model's weights, against the same masks with their pixels shuffled."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from pydantic import Field, NonNegativeFloat
from tqdm import tqdm

from jaxbil.classifiers.analyses.eigenvectors import mapped_back
from jaxbil.classifiers.analyses.predictions import adversarial_masks, mask_effect
from jaxbil.classifiers.datasets.dataset import Dataset, Split
from jaxbil.classifiers.datasets.loading import Data
from jaxbil.classifiers.studies.config import ImageSettings, Regime, members
from jaxbil.classifiers.studies.images import (
    class_number,
    load_examples,
    lock_for_data,
    member_table,
    mlp_findings,
    mlp_task,
    mnist_protocol,
)
from jaxbil.classifiers.studies.images_page import BAND, by_group, image_page, means_by
from jaxbil.classifiers.studies.models import Models
from jaxbil.report.drawing import Figure, curves, gallery, legend, tidy
from jaxbil.report.page import Page, Picture, Section, Table
from jaxbil.storage.workspace import Workspace
from jaxbil.study import measuring, steps
from jaxbil.study.claims import Claim, Protocol
from jaxbil.study.config import MOST_VALUES, Axis
from jaxbil.study.runs import Runs
from jaxbil.study.steps import Findings
from jaxbil.sweep.engine import Trained
from jaxbil.tensor.spectrum import Spectrum

_BORDER = 3  # pixels
_RARE = 0.01  # of the training images
_SEPARATED = 10  # a mask excites one of at least this many eigenvectors, and none of the others

REGIMES = {"noise": "with noise", "none": "with no regularisation, on rare edge pixels"}
_MEASURES = {"accuracy": "Accuracy, %", "to_target": "Others sent to the target, %"}
_METHODS = ("study", "original")
_KINDS = ("weights", "random")
_EFFECTS = ["accuracy", "to_target"]

_logits = jax.jit(lambda model, x: model(x))


class MaskConfig(ImageSettings):
    """Each seed trains a model with `noise`, and one with no regularisation whose masks keep to the edge."""

    GROWING = ("seeds", "strengths")

    noise: NonNegativeFloat = 0.15
    target: str | int = "3"
    masks: int = Field(default=3, ge=1, le=MOST_VALUES)
    strengths: Axis[NonNegativeFloat] = (0.0, 1.0, 2.0, 3.0, 4.0, 5.0)


def run(config: MaskConfig, workspace: Workspace, data: Data | None = None) -> Findings:
    config, examples = load_examples(config, data)
    target = class_number(examples, "target", config.target)
    regimes = {"noise": Regime(noise=config.noise), "none": Regime()}
    task = mlp_task(config, examples, noisy=config.noise > 0)

    lock_for_data(workspace, config, examples)
    trained = steps.train(workspace, task, members(config, regimes), (examples.train, examples.test))

    record = _attack(trained, examples, target, config, workspace)
    table = member_table(trained, {})
    claims = judge(table, record.effects, mnist_protocol(config, MaskConfig(), examples))
    return mlp_findings(trained, examples, table, record, claims)


@dataclasses.dataclass(frozen=True)
class MaskRecord:
    """`pictures` is [pictured, from the weights or shuffled, masks, pixels]. `effects` are means over the masks."""

    pictures: np.ndarray
    pictured: np.ndarray
    effects: pd.DataFrame


class Masks(NamedTuple):
    """What is kept of one model: by method, [`_KINDS`, masks, pixels]."""

    by_method: dict[str, np.ndarray]


class Effects(NamedTuple):
    """What is kept of one model at one strength: [`_METHODS`, `_KINDS`, `_EFFECTS`], as means over the masks."""

    means: np.ndarray


def _attack(trained: Trained, data: Dataset, target: int, config: MaskConfig, workspace: Workspace) -> MaskRecord:
    models = Models.of(trained, workspace).unless_all_diverged()
    regimes = models.table["regime"].to_dict()  # without noise, the two regimes have the same weights
    masks = models.measured(Masks, lambda new: _masks(models, new, data, target, config.masks), regimes)
    names = {
        (index, strength): f"{name}{regimes[index]}{strength}"
        for index, name in models.fingerprints.items()
        for strength in config.strengths
    }
    found = measuring.once_each(
        workspace.stages / "effects", Effects, names, lambda new: _effects(models, masks, new, data.test, target)
    )
    pictures: dict[str, np.ndarray] = {}
    effects = []
    for index, (by_method,) in masks.items():
        for method, *by_strength in zip(
            _METHODS, *(found[index, each].means for each in config.strengths), strict=True
        ):
            repeated_to_fill = by_method[method].take(range(config.masks), 1, mode="wrap")
            pictures.setdefault(f"{regimes[index]}, {method}", repeated_to_fill)
            for kind, effect in zip(_KINDS, np.stack(by_strength, -1), strict=True):
                keys = {"regime": regimes[index], "method": method, "mask": kind, "seed": models.table["seed"][index]}
                columns = dict(zip(_EFFECTS, effect, strict=True))
                effects.append(pd.DataFrame({**keys, "strength": config.strengths, **columns}))
    return MaskRecord(
        pictures=np.stack(list(pictures.values())),
        pictured=np.array(list(pictures)),
        effects=pd.concat(effects, ignore_index=True),
    )


def _masks(models: Models, rows: list[int], data: Dataset, target: int, count: int) -> Iterator[tuple[int, Masks]]:
    edge = _rare_edge(data)
    mean_of_others = data.train.x[data.train.y != target].mean(0)
    for index, spectrum in models.in_chunks(rows, lambda model, _, solve: solve(model.interaction("embed")), ()):
        member = models.table.loc[index]
        rng = np.random.default_rng(member["seed"])
        allowed = edge if member["regime"] == "none" else np.ones_like(edge)
        embed = models.weights[index]["embed.weight"]
        by_method = {}
        for method, unsigned in _masks_by_method(jax.device_put(spectrum), embed, target, count).items():
            # A mask and its negative excite the same eigenvector; this sign adds to what images already have.
            signs = np.where(unsigned @ mean_of_others < 0, -1, 1)
            masks = unsigned * signs[:, None] * allowed
            shuffled = masks.copy()
            shuffled[:, allowed] = rng.permuted(masks[:, allowed], axis=1)
            by_method[method] = np.stack([masks, shuffled])
        yield index, Masks(by_method)


def _effects(
    models: Models, masks: Mapping[int, Masks], trials: list[tuple[int, float]], test: Split, target: int
) -> Iterator[tuple[tuple[int, float], Effects]]:
    """For each model's row and strength in `trials`."""
    x = jax.device_put(test.x)
    for index, strength in tqdm(trials, "Masking", unit="trial", delay=2, disable=not models.workspace.progress):
        logits = functools.partial(_logits, models.model(index))
        effect = functools.partial(mask_effect, logits, x, test.y, target=target, strengths=[strength])
        means = [
            [pd.concat(map(effect, group))[_EFFECTS].mean() for group in masks[index].by_method[method]]
            for method in _METHODS
        ]
        yield (index, strength), Effects(np.array(means))


def _rare_edge(data: Dataset) -> np.ndarray:
    """The pixels near the border that are almost never lit; all those near the border if none is that rare."""
    edge = np.ones(data.image_shape, bool)
    edge[_BORDER:-_BORDER, _BORDER:-_BORDER] = False
    rare = edge.ravel() & ((data.train.x != 0).mean(0) < _RARE)
    return rare if rare.any() else edge.ravel()


def _masks_by_method(spectrum: Spectrum, embed: np.ndarray, target: int, masks: int) -> dict[str, np.ndarray]:
    """By the reproduction study's method, from one class's pixel pictures, and by Pearce et al.'s, from all classes."""
    count = max(_SEPARATED, masks)
    from_pictures = adversarial_masks(mapped_back(spectrum, embed), target, count=count)
    in_embedding = adversarial_masks(spectrum, target, count=count, all_outputs=True)
    return {"study": from_pictures[:masks], "original": in_embedding[:masks] @ embed}


def judge(table: pd.DataFrame, effects: pd.DataFrame, protocol: Protocol) -> list[Claim]:
    """`effects` has no rows for a model that diverged."""
    effects = protocol.select(effects, {"strengths": "strength"})
    strongest = _strongest(effects).query("method == 'study'")
    accuracy = strongest.pivot(index=["regime", "seed"], columns="mask", values="accuracy")
    gaps = (100 * (accuracy["random"] - accuracy["weights"])).reset_index(name="gap")
    return [
        protocol.claim(
            table[table["regime"] == regime],
            label="V6",
            statement=f"Masks from the weights hurt more than random ones: {about}",
            measure="accuracy under random masks minus under ours, in points, at the greatest strength",
            values=gaps.loc[gaps["regime"] == regime, "gap"],
            control="the same masks with their pixels shuffled",
            above=0,
        )
        for regime, about in REGIMES.items()
    ]


def _strongest(effects: pd.DataFrame) -> pd.DataFrame:
    return effects[effects["strength"] == effects["strength"].max()]


def make_page(runs: Runs) -> Page:
    record = runs.record(MaskRecord)
    effects = record.effects.assign(line=record.effects["method"] + ", " + record.effects["mask"])
    effects[list(_MEASURES)] *= 100
    figure = Figure(10, 6.2)
    for row, (regime, about) in zip(figure.subplots(2, 2), REGIMES.items(), strict=True):
        for axes, (key, name) in zip(row, _MEASURES.items(), strict=True):
            curves(axes, effects[effects["regime"] == regime], "strength", key, "line")
            tidy(axes, about.capitalize(), "Norm of the mask", name)
        legend(row[0], "Method, mask")
    columns = [f"{kind} {place + 1}" for kind in ("mask", "random") for place in range(record.pictures.shape[2])]
    pictures = record.pictures.reshape(-1, len(columns), *runs.results["data"]["image_shape"])
    sheet = gallery(pictures, record.pictured, columns)
    about = (
        f"A mask excites one positive eigenvector of class {runs.config['target']} and none of nine others. The "
        "method “study” is the reproduction study's, which builds it from that class's pixel pictures. The method "
        "“original” is that of Pearce et al., who build it from all classes in the embedding basis. "
        "A random mask has the same pixels, shuffled."
    )
    sections = [
        Section("The masks", about, [Picture("masks", sheet, "For the first seed. Rows are by regime and method.")]),
        Section(
            "What they do",
            "Each mask is added to every test image. The table is for the greatest strength.",
            [Picture("effects", figure, f"Averaged over masks. {BAND}"), Table(summary(runs))],
        ),
    ]
    return image_page(runs, "Adversarial masks", _opening(runs, record), sections)


def summary(runs: Runs) -> pd.DataFrame:
    strongest = _strongest(runs.record(MaskRecord).effects)
    return by_group(strongest, {"regime": "Regime", "method": "Method", "mask": "Mask"}, _MEASURES)


def _opening(runs: Runs, record: MaskRecord) -> list[str]:
    unmasked = means_by(runs.table, "regime")["accuracy"]
    sentences = []
    for regime, rows in _strongest(record.effects).query("method == 'study'").groupby("regime", sort=False):
        means = rows.groupby("mask")[list(_MEASURES)].mean()
        ours = means.loc["weights"]
        random = means.loc["random"]
        sentences.append(
            f"{REGIMES[regime].capitalize()}, a mask of norm {rows['strength'].iloc[0]:g} from the weights takes "
            f"the accuracy from {unmasked[regime]:.1%} to {ours['accuracy']:.1%}, and a random one to "
            f"{random['accuracy']:.1%}. They send {ours['to_target']:.1%} and {random['to_target']:.1%} of the other "
            f"classes' images to class “{runs.config['target']}”."
        )
    return sentences
