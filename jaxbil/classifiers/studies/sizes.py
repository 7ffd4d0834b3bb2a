"""The size study: at each width, how far seeds agree on their eigenvectors, and how few keep the accuracy."""

import dataclasses
import functools
import itertools
from collections import defaultdict
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
from pydantic import NonNegativeFloat, PositiveInt

from jaxbil import sweep
from jaxbil.classifiers.analyses.eigenvectors import at_most, mapped_back
from jaxbil.classifiers.analyses.predictions import truncation_hits
from jaxbil.classifiers.analyses.similarity import eigenvector_similarity
from jaxbil.classifiers.datasets.dataset import Split
from jaxbil.classifiers.datasets.loading import Data
from jaxbil.classifiers.studies.config import ImageSettings
from jaxbil.classifiers.studies.images import (
    load_examples,
    lock_for_data,
    member_table,
    mlp_findings,
    mlp_task,
    mnist_protocol,
)
from jaxbil.classifiers.studies.images_page import (
    BAND,
    baseline,
    by_group,
    chance_cosine,
    image_page,
    mean_with_interval,
    means_by,
)
from jaxbil.classifiers.studies.models import Models
from jaxbil.classifiers.studies.vision.one_layer import (
    ACCURACY_WHEN_TRUNCATED,
    ACCURACY_WITH_TOO_FEW,
    KEPT,
    TOO_FEW,
    truncated_accuracies,
)
from jaxbil.report.drawing import Figure, colour, curves, legend, tidy
from jaxbil.report.page import Page, Picture, Section, Table, number
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.claims import Claim, Protocol, finished_seeds
from jaxbil.study.config import Axis
from jaxbil.study.runs import Runs
from jaxbil.study.steps import Findings
from jaxbil.sweep.engine import Trained
from jaxbil.tensor.arrays import einsum
from jaxbil.tensor.bilinear_mlp import BilinearMLP
from jaxbil.tensor.decomposition import Solve
from jaxbil.tensor.spectrum import Spectrum, effective_rank

_MOST_KEPT = 50  # eigenvectors a class, on the curve of truncation
_PAIR = ["first_seed", "second_seed"]


class SizeConfig(ImageSettings):
    """A model is trained for each `width` and seed."""

    GROWING = ("seeds", "width")

    width: Axis[PositiveInt] = (30, 50, 100, 300, 500, 1000)  # type: ignore[assignment]
    noise: NonNegativeFloat = 0.4
    weight_decay: NonNegativeFloat = 1.0


def run(config: SizeConfig, workspace: Workspace, data: Data | None = None) -> Findings:
    config, examples = load_examples(config, data)
    members = sweep.grid(
        width=sorted(config.width),
        seed=config.seeds,
        noise=[config.noise],
        weight_decay=[config.weight_decay],
        learning_rate=[config.learning_rate],
    )
    shared = config.model_dump(include=set(ImageSettings.model_fields) - {"width"})
    tasks = {
        width: mlp_task(ImageSettings(**shared, width=width), examples, noisy=config.noise > 0)
        for width in config.width
    }

    lock_for_data(workspace, config, examples)
    splits = (examples.train, examples.test)
    trained = steps.train(workspace, lambda width: tasks[width], members, splits, shapes=["width"])

    table, record = measure(trained, examples.test, workspace)
    claims = judge(table, record.similarity, mnist_protocol(config, SizeConfig(), examples))
    return mlp_findings(trained, examples, table, record, claims)


@dataclasses.dataclass(frozen=True)
class SizeRecord:
    """`truncation` has a row per model and `k`. `similarity` has one per pair of seeds, class and `rank`."""

    truncation: pd.DataFrame
    similarity: pd.DataFrame


class Measured(NamedTuple):
    """What is kept of one model. `values` and `pictures` are of its leading eigenvectors."""

    rank: Any
    hits: Any
    values: Any
    pictures: Any


def _measured(model: BilinearMLP, test: Split, solve: Solve) -> Measured:
    embed = model.embed[...]
    spectrum = solve(model.interaction("embed"))
    hits, _ = truncation_hits(at_most(spectrum, _MOST_KEPT), einsum("bi,wi->bw", test.x, embed), test.y)
    pictures = mapped_back(at_most(spectrum, KEPT), embed)
    return Measured(jnp.nanmean(effective_rank(spectrum)), hits, pictures.values, pictures.vectors)


def measure(trained: Trained, test: Split, workspace: Workspace) -> tuple[pd.DataFrame, SizeRecord]:
    models = Models.of(trained, workspace).unless_all_diverged()
    measures = {}
    truncation = []
    pictures: dict[int, dict[int, Spectrum]] = defaultdict(dict)  # by width, then by seed
    for index, found in models.measured(Measured, lambda new: models.in_chunks(new, _measured, test)).items():
        member = trained.members[index]
        accuracy = found.hits / len(test.y)
        kept = 1 + np.arange(len(accuracy))
        truncation.append(pd.DataFrame({"width": member["width"], "k": kept, "accuracy": accuracy}))
        measures[index] = {"effective_rank_embed": found.rank, **truncated_accuracies(accuracy)}
        pictures[member["width"]][member["seed"]] = Spectrum(found.values, found.pictures)
    record = SizeRecord(pd.concat(truncation, ignore_index=True), _similarity(pictures))
    return member_table(trained, measures), record


def _similarity(pictures: dict[int, dict[int, Spectrum]]) -> pd.DataFrame:
    rows = []
    for width, by_seed in pictures.items():
        for pair, (first, second) in enumerate(itertools.combinations(by_seed, 2)):
            cosines = eigenvector_similarity(by_seed[first], by_seed[second])
            controls = eigenvector_similarity(by_seed[first], _with_classes_shifted(by_seed[second]))
            rows += [
                (width, pair, rank + 1, cosine, first, second, controls[label, rank])
                for (label, rank), cosine in np.ndenumerate(cosines)
            ]
    columns = ["width", "pair", "rank", "cosine", "first_seed", "second_seed", "cosine_control"]
    return pd.DataFrame(rows, columns=columns).astype(float)


def _with_classes_shifted(spectrum: Spectrum) -> Spectrum:
    return Spectrum(np.roll(spectrum.values, 1, 0), np.roll(spectrum.vectors, 1, 0))


def judge(table: pd.DataFrame, similarity: pd.DataFrame, protocol: Protocol) -> list[Claim]:
    table = protocol.select(table)
    rows = finished_seeds(table)
    similarity = similarity[similarity[_PAIR].isin(set(rows["seed"])).all(axis=1)]
    small = similarity[similarity["width"] == table["width"].min()]
    large = similarity[similarity["width"] == table["width"].max()]
    first_pictures = large[large["rank"] == 1].groupby(_PAIR)

    def points_lost(column: str) -> pd.Series:
        return (100 * (rows["accuracy"] - rows[column])).groupby(rows["seed"]).max()

    claim = functools.partial(protocol.claim, rows, note="The reproduction study plots it; the threshold is jaxbil's.")
    return [
        claim(
            label="Fig. 2a",
            statement="Seeds learn the same top eigenvectors",
            measure="|cos| of the first pixel pictures at the largest width, by pair of seeds",
            values=first_pictures["cosine"].mean(),
            control="the pictures of another class",
            control_values=first_pictures["cosine_control"].mean(),
            pooled=True,
            above=0.8,
        ),
        claim(
            label="Fig. 2a",
            statement="Larger models agree more",
            measure=f"mean |cos| over the top {KEPT}, largest width minus smallest, by pair of seeds",
            values=large.groupby(_PAIR)["cosine"].mean() - small.groupby(_PAIR)["cosine"].mean(),
            pooled=True,
            control="the smallest width",
            above=0,
        ),
        claim(
            label="Fig. 2b",
            statement=f"{KEPT} eigenvectors a class keep nearly the full accuracy at every size",
            measure="points of accuracy lost, at the worst width",
            values=points_lost(ACCURACY_WHEN_TRUNCATED),
            control=f"{TOO_FEW} eigenvectors a class",
            control_values=points_lost(ACCURACY_WITH_TOO_FEW),
            below=0.3,
        ),
    ]


def make_page(runs: Runs) -> Page:
    record = runs.record(SizeRecord)
    figure = Figure(10, 3.8)
    alike, truncated = figure.subplots(1, 2)
    for index, (_, rows) in enumerate(record.similarity.groupby("width")):
        mean_with_interval(alike, rows.groupby("rank")["cosine"], colour(index))
    alike.set_xticks([1, 5, 10, 15, 20])
    tidy(alike, "Across seeds", "Eigenvector, by descending |eigenvalue|", "|cos| of the pixel pictures")
    errors = record.truncation.eval("error = 100 * (1 - accuracy)")
    curves(truncated, errors, "k", "error", "width", marker=None)
    truncated.set_yscale("symlog", linthresh=1)
    ticks = [1, 2, 5, 10, 20, 50]
    truncated.set_yticks(ticks, map(str, ticks))
    tidy(truncated, "Truncation", "Eigenvectors kept per class", "Test error, %")
    legend(truncated, "Width")
    caption = (
        f"Left: means over classes and pairs of seeds, with 90% t intervals; it needs two seeds. Right: {BAND.lower()}"
    )
    about = (
        "The reproduction study's Figure 2. Eigenvectors are of the embedding basis, and compared after mapping them "
        "back to pixels."
    )
    section = Section(
        "Agreement and truncation by width", about, [Picture("sizes", figure, caption), Table(summary(runs))]
    )
    return image_page(runs, "A size sweep", _opening(runs, record), [section])


def summary(runs: Runs) -> pd.DataFrame:
    measures = {
        "accuracy": "Accuracy, %",
        ACCURACY_WHEN_TRUNCATED: f"With {KEPT} eigenvectors, %",
        "effective_rank_embed": "Rank (embedding)",
    }
    table = by_group(runs.table, {"width": "Width"}, measures)
    first = _first_cosines(runs.record(SizeRecord))
    return table.assign(**{"|cos| of the first": table["Width"].map(first).map(number)})


def _first_cosines(record: SizeRecord) -> pd.Series:
    """By width, how alike two seeds' first eigenvectors are. A width with one finished seed has no entry."""
    return record.similarity.query("rank == 1").groupby("width")["cosine"].mean()


def _opening(runs: Runs, record: SizeRecord) -> list[str]:
    data = runs.results["data"]
    means = means_by(runs.table, "width").sort_index()
    widest = means.iloc[-1]
    narrowest = f" At width {means.index[0]} it is {means['accuracy'].iloc[0]:.1%}." if len(means) > 1 else ""
    sentences = [
        f"At width {widest.name}, the test accuracy is {widest['accuracy']:.1%}, and "
        f"{widest[ACCURACY_WHEN_TRUNCATED]:.1%} with at most {KEPT} eigenvectors a class; {baseline(data)}.{narrowest}"
    ]
    cosines = _first_cosines(record)
    if len(cosines):
        extremes = cosines.iloc[sorted({0, len(cosines) - 1})]
        agreement = " and ".join(f"{cosine:.2f} at width {width:.0f}" for width, cosine in extremes.items())
        sentences.append(
            f"The first eigenvectors of two seeds have a |cos| of {agreement}; "
            f"random pictures have about {chance_cosine(data):.2f}."
        )
    return sentences
