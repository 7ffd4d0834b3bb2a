"""The mask study's report."""

import pandas as pd

from jaxbil.classifiers.studies.images_page import BAND, by_group, image_page, means_by
from jaxbil.classifiers.studies.masks import MaskRecord
from jaxbil.classifiers.studies.masks_claims import REGIMES
from jaxbil.report.drawing import Figure, curves, gallery, legend, tidy
from jaxbil.report.page import Page, Picture, Section, Table
from jaxbil.study.runs import Runs

_MEASURES = {"accuracy": "Accuracy, %", "to_target": "Others sent to the target, %"}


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
    return image_page(runs, "Adversarial masks", _opening(runs), sections)


def summary(runs: Runs) -> pd.DataFrame:
    return by_group(_strongest(runs), {"regime": "Regime", "method": "Method", "mask": "Mask"}, _MEASURES)


def _strongest(runs: Runs) -> pd.DataFrame:
    effects = runs.record(MaskRecord).effects
    return effects[effects["strength"] == effects["strength"].max()]


def _opening(runs: Runs) -> list[str]:
    unmasked = means_by(runs.table, "regime")["accuracy"]
    sentences = []
    for regime, rows in _strongest(runs).query("method == 'study'").groupby("regime", sort=False):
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
