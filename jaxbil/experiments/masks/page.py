"""The mask study's report."""

import pandas as pd

from jaxbil.drawing import Figure, curves, gallery, legend, tidy
from jaxbil.experiments.images.page import BAND, by_group, image_page
from jaxbil.experiments.masks.claims import REGIMES
from jaxbil.experiments.masks.measure import MaskRecord
from jaxbil.report.parts import Page, Picture, Section, Table
from jaxbil.runs import Runs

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
        f"A mask excites one positive eigenvector of class {runs.config['target']} and none of nine others. The study "
        "builds it from that class's pixel pictures, and the original paper from all classes in the embedding basis. "
        "A random mask has the same pixels, shuffled. The table is for the greatest strength."
    )
    parts = [Picture("effects", figure, f"Averaged over masks. {BAND}"), Picture("masks", sheet, "For the first seed.")]
    return image_page(runs, "Adversarial masks", [Section("Masks", about, [Table(summary(runs)), *parts])])


def summary(runs: Runs) -> pd.DataFrame:
    effects = runs.record(MaskRecord).effects
    strongest = effects[effects["strength"] == effects["strength"].max()]
    return by_group(strongest, {"regime": "Regime", "method": "Method", "mask": "Mask"}, _MEASURES)
