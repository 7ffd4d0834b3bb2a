"""Decompose every deep classifier, and collect the numbers that the table and figures use."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import pandas as pd
from tqdm import tqdm

from jaxbil.classifiers.analyses.narrowing import UNIT_VARIANCE, Narrowing, narrowing
from jaxbil.classifiers.datasets.dataset import Dataset
from jaxbil.classifiers.studies.images_page_seeds import training_sample
from jaxbil.classifiers.studies.vision.deep import branches_to_measure, shown_tree
from jaxbil.classifiers.studies.vision.deep_record import HEADLINE_SHARE, DeepRecord, ShownTrees
from jaxbil.runtime.resources import release_free_memory
from jaxbil.tensor.bilinear_mlp import BilinearMLP
from jaxbil.tensor.chains.chain import bond_spectra
from jaxbil.tensor.chains.class_tree import class_tree

_SHARES = (0.02, 0.05, 0.1, 0.15, 0.2, HEADLINE_SHARE, 0.5, 0.7, 1.0)
_PCA_SAMPLE = 10_000


def measure(
    settings: pd.DataFrame, models: Mapping[int, BilinearMLP], layers: int, data: Dataset, progress: bool
) -> tuple[pd.DataFrame, DeepRecord]:
    """`settings` has a row with a `regime` for each model. The rows that `models` lacks diverged, and get NaN."""
    table = settings.assign(accuracy=np.nan, diverged=~settings.index.isin(list(models)))
    shown = table[~table["diverged"]].drop_duplicates("regime").index
    widest = max((max(model.chain().widths) for model in models.values()), default=0)
    branches = branches_to_measure(layers, data)
    spectra = np.full((len(table), layers + 1, widest), np.nan)
    narrowed = np.full((len(Narrowing._fields), len(table), len(_SHARES)), np.nan)
    tree_sizes, tree_accuracy = np.full((2, len(table), 1 + branches), np.nan)

    x, y = data.test
    trees = []
    for index, model in tqdm(models.items(), "Decomposing", unit="model", disable=not progress):
        chain = model.chain()
        predictions = np.asarray(model(x)).argmax(-1)
        table.loc[index, "accuracy"] = np.mean(predictions == y)
        for bond, values in enumerate(bond_spectra(chain, constant=False, covariance=UNIT_VARIANCE)):
            spectra[index, bond, : len(values)] = values
        narrowed[:, index] = narrowing(model, _SHARES, training_sample(data, _PCA_SAMPLE), data.test)
        if branches:
            tree = class_tree(chain, branches, covariance=UNIT_VARIANCE)
            curve = tree.accuracies(x, y)
            # A narrow bond ends the curve early, and a larger tree would then be the same tree.
            curve = curve.set_index("branches").reindex(range(1 + branches)).ffill()
            tree_sizes[index] = curve["size"]
            tree_accuracy[index] = curve["accuracy"]
            if index in shown:
                trees.append(shown_tree(tree, predictions, data))
        release_free_memory()

    curves = Narrowing(*narrowed)
    for name, curve in curves._asdict().items():
        table[f"narrowed_{name}"] = curve[:, _SHARES.index(HEADLINE_SHARE)]
    record = DeepRecord(
        history={},
        spectra=spectra,
        shares=np.array(_SHARES),
        narrowing=curves,
        tree_sizes=tree_sizes,
        tree_accuracy=tree_accuracy,
        shown=shown.to_numpy(),
        trees=ShownTrees(*map(np.stack, zip(*map(dataclasses.astuple, trees), strict=True))) if trees else None,
    )
    return table, record
