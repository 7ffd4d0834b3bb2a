"""The noise study: what input noise in training does to accuracy, rank and the eigenvectors."""

import pandas as pd
from pydantic import NonNegativeFloat

from jaxbil.classifiers.datasets.loading import Data
from jaxbil.classifiers.studies.config import ImageSettings, Regime, members
from jaxbil.classifiers.studies.images import load_examples, lock_for_data, mlp_findings, mlp_task, mnist_protocol
from jaxbil.classifiers.studies.images_page import ALL_DIVERGED, BAND, baseline, by_group, image_page, means_by
from jaxbil.classifiers.studies.vision import strokes
from jaxbil.classifiers.studies.vision.claims import ACCURACY, RANK
from jaxbil.classifiers.studies.vision.one_layer import ClassifierRecord
from jaxbil.classifiers.studies.vision.one_layer_page import top_eigenvectors
from jaxbil.classifiers.studies.vision.study import kind_of, measure_sweep, models_of
from jaxbil.report.drawing import Figure, curves, tidy
from jaxbil.report.page import Page, Picture, Section, Table
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.claims import Claim, Protocol, finished_seeds
from jaxbil.study.config import Axis
from jaxbil.study.runs import Runs
from jaxbil.study.steps import Findings

_MEASURES = {
    "accuracy": "Accuracy, %",
    "effective_rank_embed": "Rank (embedding)",
    "effective_rank_input": "Rank (input)",
}


class NoiseConfig(ImageSettings):
    """A model is trained for each `noise` and seed."""

    GROWING = ("seeds", "noise")

    noise: Axis[NonNegativeFloat] = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5)
    weight_decay: NonNegativeFloat = 0.0


def run(config: NoiseConfig, workspace: Workspace, data: Data | None = None) -> Findings:
    config, examples = load_examples(config, data)
    regimes = {
        f"noise {level}": Regime(noise=level, weight_decay=config.weight_decay) for level in sorted(config.noise)
    }
    task = mlp_task(config, examples, noisy=any(config.noise))

    lock_for_data(workspace, config, examples)
    trained = steps.train(workspace, task, members(config, regimes), (examples.train, examples.test))

    table, record = measure_sweep(trained, models_of(trained, workspace), examples, kind_of(1))
    claims = judge(table, mnist_protocol(config, NoiseConfig(), examples))
    return mlp_findings(trained, examples, table, record, claims)


def judge(table: pd.DataFrame, protocol: Protocol) -> list[Claim]:
    table = protocol.select(table)
    extremes = (table["noise"].min(), table["noise"].max())
    rows = finished_seeds(table[table["noise"].isin(extremes)])
    least, most = (rows[rows["noise"] == level].set_index("seed") for level in extremes)
    return [
        protocol.claim(
            rows,
            label="Fig. 3",
            statement="Noise spreads the weight over more eigenvectors",
            measure="effective rank, most noise ÷ least, embedding basis",
            control="the least noise",
            published=RANK["noise"] / RANK["none"],
            values=most["effective_rank_embed"] / least["effective_rank_embed"],
            above=1,
        ),
        protocol.claim(
            rows,
            label="Fig. 3",
            statement="Noise improves accuracy",
            measure="accuracy, most noise minus least, in points",
            control="the least noise",
            published=ACCURACY["noise"] - ACCURACY["none"],
            values=100 * (most["accuracy"] - least["accuracy"]),
            above=0,
        ),
        protocol.claim(
            rows,
            label="Fig. 7",
            statement="Noise makes the top eigenvectors smoother",
            measure="roughness, most noise ÷ least",
            control="the least noise",
            values=most["roughness"] / least["roughness"],
            below=1,
            note="The reproduction study judges by eye; this measure is jaxbil's.",
        ),
    ]


def make_page(runs: Runs) -> Page:
    if runs.table["diverged"].all():
        return image_page(runs, "A noise sweep", [ALL_DIVERGED], [])
    record = runs.record(ClassifierRecord)
    figure = Figure(10, 3.2)
    for axes, (key, name) in zip(figure.subplots(1, 3), _MEASURES.items(), strict=True):
        curves(axes, runs.table.assign(accuracy=100 * runs.table["accuracy"]), "noise", key)
        tidy(axes, name, "Noise", "")
    sheet = top_eigenvectors(runs, record)
    sections = [
        Section(
            "Eigenvectors",
            "A row for each level of noise, and a column for each class, as in the reproduction study's Figure 7.",
            [Picture("eigenvectors", sheet, "Each class's top positive eigenvector, in the input basis.")],
        ),
        *strokes.sections(runs),
        Section(
            "Accuracy and rank",
            "Against the noise in training, as in the reproduction study's Figure 3. Test images are always clean.",
            [Table(summary(runs)), Picture("noise", figure, BAND)],
        ),
    ]
    made_of_strokes = strokes.finding(runs, runs.table["regime"][record.pictured[-1]])
    return image_page(runs, "A noise sweep", list(filter(None, [*_opening(runs), made_of_strokes])), sections)


def summary(runs: Runs) -> pd.DataFrame:
    return by_group(runs.table, {"noise": "Noise"}, {**_MEASURES, "roughness": "Roughness"})


def _opening(runs: Runs) -> list[str]:
    means = means_by(runs.table, "noise").sort_index()
    least = means.iloc[0]
    most = means.iloc[-1]

    def at_least_and_most(column: str, spec: str) -> str:
        first = f"{least[column]:{spec}} at noise {least.name:g}"
        return first if len(means) == 1 else f"{first} and {most[column]:{spec}} at noise {most.name:g}"

    return [
        f"The test accuracy is {at_least_and_most('accuracy', '.1%')}; {baseline(runs.results['data'])}.",
        f"The roughness of the top eigenvectors, which is 1 for white noise and 0 for a flat image, is "
        f"{at_least_and_most('roughness', '.2f')}. The effective rank over the pixels is "
        f"{at_least_and_most('effective_rank_input', '.1f')}.",
    ]
