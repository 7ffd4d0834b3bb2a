"""The transfer study: digit models on other writers' digits, and their interactions against those of letters."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pydantic import NonNegativeFloat
from scipy import stats

from jaxbil import sweep
from jaxbil.classifiers.analyses.eigenvectors import at_most, decompose_through, leading, mapped_back
from jaxbil.classifiers.analyses.similarity import permutation_test, spectrum_similarity
from jaxbil.classifiers.datasets.dataset import Dataset, centred
from jaxbil.classifiers.datasets.loading import Data, load_dataset
from jaxbil.classifiers.datasets.official import OFFICIAL, why_not_official
from jaxbil.classifiers.studies.config import ImageSettings, Regime, members
from jaxbil.classifiers.studies.images import (
    load_examples,
    lock_for_data,
    majority_share,
    member_table,
    mlp_findings,
    mlp_task,
    mnist_protocol,
)
from jaxbil.classifiers.studies.models import Models
from jaxbil.errors import DataError, InputError
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.claims import Claim, Protocol, finished_seeds
from jaxbil.study.config import PathText
from jaxbil.study.steps import Findings
from jaxbil.sweep.engine import Trained
from jaxbil.sweep.task import Member
from jaxbil.tensor.bilinear_mlp import BilinearMLP
from jaxbil.tensor.closed_form import similarity
from jaxbil.tensor.decomposition import Solve
from jaxbil.tensor.interaction import Interaction
from jaxbil.tensor.spectrum import Spectrum, with_fixed_signs

_TRAINED_ON = ("main", "digits", "letters")  # the values of a member's `source`
_BOX = 20 / 28  # MNIST's digits fill a 20-pixel box in a 28-pixel frame
_PUBLISHED_ON = {"digits": "emnist_digits", "letters": "emnist_letters", "usps": "usps"}  # by config key

SIMILAR: Sequence[Any] = ("0O", "1I", "2Z", "5S")  # a digit, then a letter
DISSIMILAR = ("0X", "1W", "3H", "7O", "4A", "6F", "8L", "9R")
_SPECTRA = ("exact", "published")
_MEASURES = (*_SPECTRA, "cosine")
_RANKS = (1, 2, 5, 10, 20, 30, 50)
_PUBLISHED_RANK = 20
_PICTURES_A_SIGN = 5
_SEEDS_AT_ONCE = 8  # each holds about 20 MB of eigenvectors until it is compared

_PUBLISHED_SHARES = {"O": 99.60, "I": 87.08, "Z": 88.75, "S": 87.38}  # per cent classed as the like digit
_CLEAR_GAP = 0.2


class TransferConfig(ImageSettings):
    """Models train on `dataset`, `digits` and `letters` with this regularisation, and on `dataset` without."""

    digits: PathText = "emnist_digits"
    letters: PathText = "emnist_letters"
    usps: PathText = "usps"
    noise: NonNegativeFloat = 0.5
    weight_decay: NonNegativeFloat = 1.0


def run(config: TransferConfig, workspace: Workspace, data: Data | None = None) -> Findings:
    config, main = load_examples(config, data)
    others = _load_others(config, main)
    sets = _centred_sets(main, others)
    splits = {source: (sets[source].train, sets[source].test) for source in _TRAINED_ON}

    lock_for_data(workspace, config, main, others)
    task = functools.partial(_make_task, config, sets)
    trained = steps.train(workspace, task, _members(config), splits, shapes=["source"])

    table, record = _measure(trained, sets, workspace)
    protocol = mnist_protocol(config, TransferConfig(), main, *others)
    majorities = {key: majority_share(data) for key, data in sets.items()}
    claims = judge(table, record.tests, protocol, unofficial_sets(others), majorities)
    findings = mlp_findings(trained, main, table, record, claims)
    notes = [f"{dataset.name}: {note}" for dataset in (main, *others.values()) for note in dataset.notes]
    return dataclasses.replace(findings, data_facts={**findings.data_facts, "notes": notes})


def _load_others(config: TransferConfig, main: Dataset) -> dict[str, Dataset]:
    """The data sets beside the main one, by config key. All must have the classes that the claims name."""
    others = {key: load_dataset(getattr(config, key)) for key in _PUBLISHED_ON}
    digits = {pair[0] for pair in (*SIMILAR, *DISSIMILAR)}
    letters = {pair[1] for pair in (*SIMILAR, *DISSIMILAR)}
    for key, data in {"main": main, **others}.items():
        needed = letters if key == "letters" else digits
        is_grey = len(data.image_shape) == 2
        labels_agree = key == "letters" or data.classes == main.classes
        if not (is_grey and labels_agree and needed <= set(data.classes)):
            raise DataError(f"{data.name} must hold grey images of the classes {', '.join(sorted(needed))}.")
    return others


def unofficial_sets(others: Mapping[str, Dataset]) -> dict[str, str]:
    """By config key: how each set differs from the one that the reproduction study used, if it does."""
    differences = {}
    for key, name in _PUBLISHED_ON.items():
        if (reason := why_not_official(name, others[key])) is not None:
            differences[key] = f"the data under {key} is not the official {OFFICIAL[name].title} ({reason})"
    return differences


def _centred_sets(main: Dataset, others: Mapping[str, Dataset]) -> dict[str, Dataset]:
    """Each set centred by its mass in the main set's frame. `usps_box` is USPS again, at the size of MNIST's digits."""
    frame = main.image_shape
    sets = {key: centred(data, frame) for key, data in {"main": main, **others}.items()}
    sets["usps_box"] = centred(others["usps"], frame, tuple(round(_BOX * side) for side in frame))
    return sets


def _members(config: TransferConfig) -> list[Member]:
    full = {"full": Regime(noise=config.noise, weight_decay=config.weight_decay)}
    regimes = {"main": {"none": Regime(), **full}, "digits": full, "letters": full}
    return [{"source": source, **member} for source in _TRAINED_ON for member in members(config, regimes[source])]


def _make_task(config: TransferConfig, sets: Mapping[str, Dataset], source: str) -> sweep.Task:
    """The engine's data has `(train, test)` for each source."""
    task = mlp_task(config, sets[source], noisy=config.noise > 0)
    return dataclasses.replace(
        task,
        draw=lambda key, splits, rows: task.draw(key, splits[source], rows),
        evaluate=lambda weights, splits, hyper: task.evaluate(weights, splits[source], hyper),
    )


@dataclasses.dataclass(frozen=True)
class Similarities:
    """[seeds, main digits, classes]: one measure's similarities with the other digits' model, and the letters'."""

    digits: np.ndarray
    letters: np.ndarray


@dataclasses.dataclass(frozen=True)
class TransferRecord:
    """`pictures` are those of the digit 0 and the letters O and X, for the last seed. `letters` names the classes."""

    exact: Similarities
    published: Similarities
    cosine: Similarities
    letters: np.ndarray
    pictures: np.ndarray
    tests: pd.DataFrame
    by_rank: pd.DataFrame
    cosines: pd.DataFrame


class Measured(NamedTuple):
    row: dict[str, Any]


class OfSeed(NamedTuple):
    """What is kept of one seed's three models. `by_rank` is [`_SPECTRA`, `_RANKS`, pairs], and `tests` by measure."""

    with_digits: dict[str, np.ndarray]
    with_letters: dict[str, np.ndarray]
    tests: pd.DataFrame
    by_rank: np.ndarray
    cosines: np.ndarray
    pictures: np.ndarray


def _measure(
    trained: Trained, sets: Mapping[str, Dataset], workspace: Workspace
) -> tuple[pd.DataFrame, TransferRecord]:
    models = Models.of(trained, workspace).unless_all_diverged()
    images = {key: data.test.x for key, data in sets.items()}
    weights = {index: each for index, each in models.weights.items() if trained.members[index]["source"] != "letters"}
    of_digits = dataclasses.replace(models, weights=weights)

    def measured(rows: list[int]) -> Iterator[tuple[int, Measured]]:
        for index, answers in of_digits.in_chunks(rows, _answers, images):
            yield index, Measured(_accuracies(answers, sets))

    rows = {index: found.row for index, found in of_digits.measured(Measured, measured).items()}
    return member_table(trained, rows), _compare_models(models, sets["main"].classes, sets["letters"].classes)


def _answers(model: BilinearMLP, images: Mapping[str, Any], _: Solve) -> dict[str, Any]:
    return {key: model(x).argmax(-1) for key, x in images.items()}


def _accuracies(answers: Mapping[str, np.ndarray], sets: Mapping[str, Dataset]) -> dict[str, float]:
    """A digit model's accuracy on each set of digits, and how often it takes letters for the digits like them."""
    row = {f"on_{key}": np.mean(answers[key] == data.test.y) for key, data in sets.items() if key != "letters"}
    letters = sets["letters"]
    digits = sets["main"].classes
    for digit, letter in SIMILAR:
        is_letter = letters.test.y == letters.classes.index(letter)
        on_letter = answers["letters"][is_letter]
        shares = np.bincount(on_letter, minlength=len(digits)) / max(1, len(on_letter))
        expected = digits.index(digit)
        row[f"{letter}_as_{digit}"] = shares[expected]
        row[f"{letter}_lead"] = shares[expected] - np.delete(shares, expected).max()
        row[f"others_as_{digit}"] = np.mean(answers["letters"][~is_letter] == expected)
    return row


class _Decomposed:
    """One model's form, its `exact` input-basis spectrum, and the `published` one, which holds pixel pictures."""

    def __init__(self, form: Interaction, spectra: Mapping[str, Spectrum]) -> None:
        self.form = form
        self.spectra = {measure: at_most(spectra[measure], max(*_RANKS, _PUBLISHED_RANK)) for measure in _SPECTRA}
        by_sign = [leading(spectra["published"], sign, _PICTURES_A_SIGN)[1] for sign in (+1, -1)]
        self.pictures = with_fixed_signs(np.concatenate(by_sign, axis=1))

    def similarities(self, other: "_Decomposed") -> dict[str, np.ndarray]:
        """By measure, [our classes, theirs]."""
        return {
            "exact": np.asarray(similarity(self.form, other.form)),
            "published": self.truncated_similarity(other, "published", _PUBLISHED_RANK),
            "cosine": self.cosines(other).mean(-1),
        }

    def truncated_similarity(self, other: "_Decomposed", measure: str, k: int) -> np.ndarray:
        ours, theirs = (model.spectra[measure] for model in (self, other))
        return spectrum_similarity(at_most(ours, k), at_most(theirs, k))

    def cosines(self, other: "_Decomposed") -> np.ndarray:
        """[our classes, theirs, pictures]: each of our pictures' best |cos| among theirs."""
        return np.abs(np.nan_to_num(np.einsum("aiw,bjw->abij", self.pictures, other.pictures))).max(-1)


def _spectra(model: BilinearMLP, _: Any, solve: Solve) -> dict[str, Spectrum]:
    form, embed = model.interaction("embed"), model.embed[...]
    return {"exact": decompose_through(form, embed, solve)[0], "published": mapped_back(solve(form), embed)}


def _compare_models(models: Models, digits: Sequence[str], letters: Sequence[str]) -> TransferRecord:
    """The regularised models of each seed."""
    places = {pair: (digits.index(pair[0]), letters.index(pair[1])) for pair in (*SIMILAR, *DISSIMILAR)}

    def compare(new: list[tuple[int, ...]]) -> Iterator[OfSeed]:
        for start in range(0, len(new), _SEEDS_AT_ONCE):
            some = new[start : start + _SEEDS_AT_ONCE]
            spectra = models.in_chunks(list(itertools.chain(*some)), _spectra, ())
            decomposed = {index: _Decomposed(models.model(index).interaction(), both) for index, both in spectra}
            yield from (_of_seed([decomposed[index] for index in rows], places) for rows in some)

    seeds = _complete_seeds(models)
    found = list(models.compared("seeds", OfSeed, list(seeds.values()), compare).values())
    tests = [each.tests.assign(seed=seed, measure=_MEASURES) for seed, each in zip(seeds, found, strict=True)]
    by_rank = [
        (measure, k, "similar" if pair in SIMILAR else "dissimilar", pair, value)
        for each in found
        for (measure, k, pair), value in zip(
            itertools.product(_SPECTRA, _RANKS, places), each.by_rank.flat, strict=True
        )
    ]
    cosines = [row for each in found for row in zip(itertools.count(1), *each.cosines)]

    def over_seeds(measure: str) -> Similarities:
        with_digits = np.stack([each.with_digits[measure] for each in found])
        return Similarities(with_digits, np.stack([each.with_letters[measure] for each in found]))

    return TransferRecord(
        exact=over_seeds("exact"),
        published=over_seeds("published"),
        cosine=over_seeds("cosine"),
        letters=np.array(letters),
        pictures=found[-1].pictures,
        tests=pd.concat(tests, ignore_index=True)[["seed", "measure", *found[0].tests]],
        by_rank=pd.DataFrame(by_rank, columns=["measure", "k", "kind", "pair", "value"]),
        cosines=pd.DataFrame(cosines, columns=["place", "0O", "0X"]),
    )


def _of_seed(models: Sequence[_Decomposed], places: Mapping[str, tuple[int, int]]) -> OfSeed:
    main, of_digits, of_letters = models
    with_letters = main.similarities(of_letters)
    pairs = tuple(np.transpose(list(places.values())))
    (zero, o), (_, x) = places["0O"], places["0X"]
    return OfSeed(
        with_digits=main.similarities(of_digits),
        with_letters=with_letters,
        tests=pd.DataFrame(_tested(with_letters[measure], places) for measure in _MEASURES),
        by_rank=np.array(
            [[main.truncated_similarity(of_letters, each, k)[pairs] for k in _RANKS] for each in _SPECTRA]
        ),
        cosines=main.cosines(of_letters)[zero, [o, x]],
        pictures=np.stack([main.pictures[zero], *of_letters.pictures[[o, x]]]),
    )


def rank_column(pair: str) -> str:
    """In `TransferRecord.tests`: where the pair's letter ranks among all letters, for its digit."""
    return f"rank_{pair}"


def _complete_seeds(models: Models) -> dict[int, tuple[int, ...]]:
    """By seed, the rows of its regularised models, in the order of `_TRAINED_ON`."""
    full = models.table.query("regime == 'full' and not diverged")
    seeds = {
        seed: tuple(rows.index) for seed, rows in full.groupby("seed", sort=False) if len(rows) == len(_TRAINED_ON)
    }
    if not seeds:
        raise InputError(
            "No seed trained on all three data sets without diverging. Lower learning_rate, and pass --overwrite."
        )
    return seeds


def _tested(matrix: np.ndarray, places: Mapping[str, tuple[int, int]]) -> dict[str, float]:
    similar = np.array([matrix[places[pair]] for pair in SIMILAR], float)
    dissimilar = np.array([matrix[places[pair]] for pair in DISSIMILAR], float)
    row = {
        "similar": similar.mean(),
        "dissimilar": dissimilar.mean(),
        "p_t_test": stats.ttest_ind(similar, dissimilar).pvalue,
        "p_permutation": permutation_test(matrix, [places[pair] for pair in SIMILAR]),
    }
    for pair, (digit, letter) in places.items():
        row[rank_column(pair)] = 1 + np.sum(matrix[digit] > matrix[digit, letter])
    return row


def judge(
    table: pd.DataFrame,
    tests: pd.DataFrame,
    protocol: Protocol,
    unofficial: Mapping[str, str],
    majorities: Mapping[str, float],
) -> list[Claim]:
    """The last two are by data set: how it differs from the official one, and its commonest class's share."""
    rows = finished_seeds(table)

    def claim(about: str, **fields: Any) -> Claim:
        """Beside the main data set, a claim depends only on the one that it is `about`."""
        differences = list(protocol.other_differences)
        if about in unofficial:
            differences.append(unofficial[about])
        return dataclasses.replace(protocol, other_differences=differences).claim(rows, **fields)

    def models(source: str, regime: str) -> pd.DataFrame:
        return rows[(rows["source"] == source) & (rows["regime"] == regime)].set_index("seed")

    def tests_of(measure: str) -> pd.DataFrame:
        return tests[(tests["measure"] == measure) & tests["seed"].isin(rows["seed"])]

    main = models("main", "full")
    plain = models("main", "none")
    digits = models("digits", "full")
    exact = tests_of("exact")
    published = tests_of("published")
    cosine = tests_of("cosine")
    return [
        *(
            claim(
                "digits",
                label="Table 7",
                statement=f"{way} transfers",
                measure="accuracy, %",
                published=value,
                values=100 * trained[f"on_{tested}"],
                control="always answering the commonest class",
                control_values=[100 * majorities[tested]],
                above=round(value - 2, 2),
            )
            for way, value, trained, tested in (
                ("MNIST to EMNIST", 97.53, main, "digits"),
                ("EMNIST to MNIST", 97.91, digits, "main"),
            )
        ),
        claim(
            "usps",
            label="Table 8",
            statement="Regularisation improves transfer to USPS",
            measure="accuracy, regularised minus not, in points",
            published=72.33 - 53.42,
            values=100 * (main["on_usps"] - plain["on_usps"]),
            control="the same seed without regularisation, which is subtracted",
            above=0,
        ),
        *(
            claim(
                "letters",
                label="Table 9",
                statement=f"{letter} is most often classed as {digit}",
                measure="% of its images",
                published=_PUBLISHED_SHARES[letter],
                values=100 * main[f"{letter}_as_{digit}"],
                control=f"the images of all other letters, classed as {digit}",
                control_values=100 * main[f"others_as_{digit}"],
                above=50,
                note="A majority is enough to be the commonest answer.",
            )
            for digit, letter in SIMILAR
        ),
        claim(
            "letters",
            label="§5.2",
            statement="QFS separates similar from dissimilar pairs",
            measure="similar minus dissimilar, computed as published",
            published=0.40 + 0.06,
            values=published["similar"] - published["dissimilar"],
            control="the same gap in the cosine baseline",
            control_values=cosine["similar"] - cosine["dissimilar"],
            above=_CLEAR_GAP,
            note="The threshold is jaxbil's: about half of the published gap.",
        ),
        claim(
            "letters",
            label="§5.2",
            statement="The same holds for Eq. 6 itself",
            measure="similar minus dissimilar, exact QFS",
            values=exact["similar"] - exact["dissimilar"],
            control="the same gap in the cosine baseline",
            control_values=cosine["similar"] - cosine["dissimilar"],
            above=_CLEAR_GAP,
            note="The threshold is jaxbil's: about half of the published gap.",
        ),
        claim(
            "letters",
            label="Table 10",
            statement="The expected letter ranks near the top of 26",
            measure="mean rank, computed as published",
            published=1.25,
            values=published[list(map(rank_column, SIMILAR))].mean(axis=1),
            control="the letters of the eight dissimilar pairs",
            control_values=published[list(map(rank_column, DISSIMILAR))].mean(axis=1),
            below=3,
            note="Chance is 13.5; the threshold is jaxbil's.",
        ),
        claim(
            "letters",
            label="Fig. 20",
            statement="Cosine similarity fails to separate them",
            measure="permutation p-value of the cosine baseline",
            values=cosine["p_permutation"],
            control="the same test of QFS as published, which should separate them",
            control_values=published["p_permutation"],
            above=0.05,
            note="The reproduction study compares only 0-O with 0-X.",
        ),
    ]
