"""Decompose every trained model, and collect the numbers that the table, claims and figures use."""

import itertools
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from jaxbil.analysis.eigenimages import class_templates, decompose_through, leading, roughness, template_match
from jaxbil.analysis.explanation import Explanation, explain
from jaxbil.analysis.truncation import truncation_accuracy
from jaxbil.data.dataset import Dataset, Split
from jaxbil.models.bilinear_mlp import BilinearMLP
from jaxbil.resources import release_free_memory
from jaxbil.sweep.engine import Trained
from jaxbil.tensor.closed_form import similarity
from jaxbil.tensor.decomposition import decompose
from jaxbil.tensor.spectrum import Spectrum, effective_rank

KEPT = 20  # eigenvectors a class, which the study finds to be enough
_SAVED_VECTORS = 32
_COLUMNS = (
    "accuracy",
    "effective_rank_embed",
    "effective_rank_input",
    "train_loss",
    "test_loss",
    f"accuracy_top{KEPT}",
    "template_match",
    "roughness",
    "seed_similarity",
)


def measure(
    trained: Trained, data: Dataset, progress: bool, residual: bool = False
) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    """A diverged member has NaN for every measure."""
    count, classes = len(trained.members), len(data.classes)
    table = pd.DataFrame(trained.members).assign(**dict.fromkeys(_COLUMNS, np.nan))
    table["diverged"] = [trained.diverged(index) for index in range(count)]
    histories = [trained.history(index) for index in range(count)]
    arrays = {f"history_{name}": np.stack([history[name] for history in histories]) for name in histories[0]}
    width = len(trained.weights(0)["embed.weight"])
    for basis, size in (("embed", width), ("input", min(width, data.train.x.shape[1]))):
        arrays[f"values_{basis}"] = np.full((count, classes, size), np.nan, np.float32)
        arrays[f"truncation_{basis}"] = np.full((count, size), np.nan)

    sound = table[~table["diverged"]]
    models = {index: BilinearMLP.from_weights(trained.weights(index), residual=residual) for index in sound.index}
    templates = class_templates(*data.train, classes)
    shown = sound.drop_duplicates("regime").index
    pictures = []
    for index, model in tqdm(models.items(), "Decomposing", unit="model", disable=not progress):
        row, curves, spectrum = _measure_model(model, data, templates)
        if histories[index]:
            row.update(train_loss=histories[index]["loss"][-1], test_loss=histories[index]["test_loss"][-1])
        table.loc[index, list(row)] = [float(value) for value in row.values()]
        for name, curve in curves.items():
            arrays[name][index] = curve
        if index in shown:
            pictures.append(_pictures(model, spectrum, data.test))
        release_free_memory()
    for _, regime in sound.groupby("regime"):
        table.loc[regime.index, "seed_similarity"] = _seed_similarity([models[i] for i in regime.index])

    arrays["shown"] = shown.to_numpy()
    for name in pictures[0] if pictures else ():
        arrays[name] = np.stack([picture[name] for picture in pictures])
    return table, arrays


def _measure_model(
    model: BilinearMLP, data: Dataset, templates: np.ndarray
) -> tuple[dict[str, Any], dict[str, Any], Spectrum]:
    x, y = data.test
    embed, form = model.embed[...], model.interaction("embed")
    in_embed = decompose(form, progress=False)
    in_input, input_ranks = decompose_through(form, embed)
    curves: dict[str, Any] = {
        "values_embed": in_embed.values,
        "values_input": in_input.values,
        "truncation_embed": truncation_accuracy(in_embed, x @ np.asarray(embed).T, y),
        "truncation_input": truncation_accuracy(in_input, x, y),
    }
    top = leading(in_input, +1, 1)[1][:, 0]
    row = {
        "accuracy": np.mean(np.asarray(model(x)).argmax(-1) == y),
        "effective_rank_embed": np.nanmean(effective_rank(in_embed)),
        "effective_rank_input": np.nanmean(input_ranks),
        f"accuracy_top{KEPT}": curves["truncation_embed"][:KEPT][-1],
    }
    if not data.features:
        row.update(
            template_match=template_match(top, templates), roughness=roughness(top.reshape(-1, *data.image_shape))
        )
    return row, curves, in_input


def _seed_similarity(models: list[BilinearMLP]) -> np.ndarray:
    """Each model's mean Quadratic Form Similarity with the others, class by class, in the input basis."""
    forms = [model.interaction() for model in models]
    totals = np.zeros(len(forms))
    for a, b in itertools.combinations(range(len(forms)), 2):
        totals[[a, b]] += np.nanmean(np.diag(similarity(forms[a], forms[b])))
    return totals / (len(forms) - 1) if len(forms) > 1 else np.full(1, np.nan)


def _pictures(model: BilinearMLP, spectrum: Spectrum, test: Split) -> dict[str, np.ndarray]:
    """One model's leading eigenvectors, and its account of the first two test images and its first mistake."""
    mistakes = np.flatnonzero(np.asarray(model(test.x)).argmax(-1) != test.y)
    examples = np.minimum([0, 1, [*mistakes[mistakes > 1], 2][0]], len(test.y) - 1)
    explanations = [explain(spectrum, test.x[example]) for example in examples]
    top = spectrum.truncate(min(_SAVED_VECTORS, spectrum.k))
    return {
        "shown_values": np.asarray(top.values),
        "shown_vectors": np.asarray(top.vectors),
        "explained_index": examples,
        "explained_label": test.y[examples],
        **{f"explained_{name}": np.stack([getattr(e, name) for e in explanations]) for name in Explanation._fields},
    }
