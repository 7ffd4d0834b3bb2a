"""The transfer study: which data each claim depends on, its control, and small runs."""

import string

import numpy as np
import pandas as pd
import pytest

import jaxbil
from jaxbil import sweep
from jaxbil.classifiers.studies.transfer import DISSIMILAR, SIMILAR, judge, rank_column, unofficial_sets
from jaxbil.study.claims import Protocol

PAPER = jaxbil.TransferConfig()


def claims_of(unofficial=(), *, others=0.1, dissimilar_rank=14, qfs_p=1e-4):
    """Of a run in which every claim holds. The keywords are its controls."""
    table = pd.DataFrame(sweep.grid(seed=PAPER.seeds, source=["main", "digits"], regime=["none", "full"]))
    table = table.assign(diverged=False, on_main=0.98, on_digits=0.98, on_usps=0.5 + 0.2 * (table["regime"] == "full"))
    for digit, letter in SIMILAR:
        table[[f"{letter}_as_{digit}", f"others_as_{digit}"]] = [0.9, others]
    tests = pd.DataFrame(sweep.grid(seed=PAPER.seeds, measure=["exact", "published", "cosine"]))
    tests = tests.assign(similar=0.4, dissimilar=0.0, p_permutation=np.where(tests["measure"] == "cosine", 0.3, qfs_p))
    tests.loc[tests["measure"] == "cosine", "dissimilar"] = 0.38
    tests[list(map(rank_column, SIMILAR))] = 1
    tests[list(map(rank_column, DISSIMILAR))] = dissimilar_rank
    differences = {key: f"other {key}" for key in unofficial}
    claims = judge(table, tests, Protocol(PAPER, PAPER), differences, {"main": 0.11, "digits": 0.1})
    return [claim.record() for claim in claims]


def labels(claims, verdict):
    return {claim["label"] for claim in claims if claim["verdict"] == verdict}


def test_every_claim_has_a_control_that_fails_where_the_claim_holds():
    claims = claims_of()
    assert {claim["verdict"] for claim in claims} == {"reproduced"}
    assert all(claim["control"] for claim in claims)
    expected = [10, 11, None, 10, 10, 10, 10, 2e-2, 2e-2, 14, 1e-4]
    assert [claim["control_mean"] for claim in claims] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("control", "label"),
    [({"others": 0.8}, "Table 9"), ({"dissimilar_rank": 2}, "Table 10"), ({"qfs_p": 0.3}, "Fig. 20")],
)
def test_a_claim_that_its_control_meets_too_is_inconclusive(control, label):
    assert labels(claims_of(**control), "inconclusive") == {label}


@pytest.mark.parametrize(
    ("key", "spoilt"),
    [("usps", {"Table 8"}), ("digits", {"Table 7"}), ("letters", {"Table 9", "§5.2", "Table 10", "Fig. 20"})],
)
def test_each_claim_depends_only_on_its_own_data(key, spoilt):
    claims = claims_of([key])
    assert labels(claims, "not comparable") == spoilt
    assert not labels(claims, "reproduced") & spoilt


def test_a_file_is_not_official_just_because_it_loads_without_notes():
    x = np.random.default_rng(0).random((20, 16, 16))
    y = np.arange(20) % 10
    data = jaxbil.load_dataset({"x_train": x, "y_train": y, "x_test": x, "y_test": y})
    assert not data.notes
    assert unofficial_sets(dict.fromkeys(("digits", "letters", "usps"), data)).keys() == {"digits", "letters", "usps"}


@pytest.mark.slow
def test_a_run_measures_its_controls_and_takes_no_other_files_for_the_official_data(tmp_path):
    rng = np.random.default_rng(0)
    patterns = np.pad(rng.random((36, 6, 6)) < 0.4, ((0, 0), (1, 1), (1, 1)))
    shapes = dict(zip(string.digits + string.ascii_uppercase, patterns, strict=True))
    shapes.update({letter: shapes[digit] for digit, letter in SIMILAR})
    for name, classes in (("digits", string.digits), ("letters", string.ascii_uppercase)):
        y = np.array(list(classes) * 10)
        x = np.stack([shapes[label] for label in y]) * rng.uniform(0.8, 1, (len(y), 8, 8))
        np.savez(tmp_path / name, x_train=x, y_train=y, x_test=x, y_test=y)
    paths = {
        **dict.fromkeys(("dataset", "digits", "usps"), tmp_path / "digits.npz"),
        "letters": tmp_path / "letters.npz",
    }
    config = jaxbil.TransferConfig(**paths, seeds=1, width=24, epochs=40, batch_size=16, learning_rate=0.02, noise=0.1)
    run = jaxbil.run_experiment(config, tmp_path / "run")
    claims = {claim["statement"]: claim for claim in run.results["claims"]}

    for statement, title in {
        "Regularisation improves transfer to USPS": "USPS (it has 100 training and 100 test images, not 7,291",
        "MNIST to EMNIST transfers": "EMNIST Digits",
        "O is most often classed as 0": "EMNIST Letters",
    }.items():
        [reason] = [difference for difference in claims[statement]["differences"] if "official" in difference]
        assert f"not the official {title}" in reason

    assert claims["MNIST to EMNIST transfers"]["control_mean"] == 10
    letters = jaxbil.load_dataset(paths["letters"])
    images = jaxbil.centre_of_mass(letters.test.x.reshape(-1, 8, 8)).reshape(-1, 64)
    answers = np.asarray(run.model(source="main", regime="full")(images)).argmax(1)
    for digit, letter in SIMILAR:
        others = answers[letters.test.y != letters.classes.index(letter)]
        control = claims[f"{letter} is most often classed as {digit}"]["control_mean"]
        assert control == pytest.approx(100 * np.mean(others == int(digit)))
    ranks = 1 + np.argsort(np.argsort(-run.analysis["published_letters"][0]))
    expected = np.mean([ranks[int(digit), letters.classes.index(letter)] for digit, letter in DISSIMILAR])
    assert claims["The expected letter ranks near the top of 26"]["control_mean"] == expected


@pytest.mark.slow
def test_transfer_to_letters_that_are_the_digits_own_shapes(short_training, tmp_path):
    rng = np.random.default_rng(0)
    shapes = dict(
        zip(
            string.digits + string.ascii_uppercase,
            np.pad(rng.random((36, 6, 6)) < 0.4, ((0, 0), (1, 1), (1, 1))),
            strict=True,
        )
    )
    shapes.update({letter: shapes[digit] for digit, letter in ("0O", "1I", "2Z", "5S")})
    for name, classes in (("digits", string.digits), ("letters", string.ascii_uppercase)):
        y = np.array(list(classes) * 10)
        np.savez(tmp_path / name, x=np.stack([shapes[label] for label in y]) * rng.uniform(0.8, 1, (len(y), 8, 8)), y=y)
    paths = dict.fromkeys(("dataset", "digits", "usps"), tmp_path / "digits.npz")
    config = jaxbil.TransferConfig(
        **{**short_training, "seeds": 1, "width": 24, "epochs": 60},
        **paths,
        letters=tmp_path / "letters.npz",
        noise=0.1,
    )
    run = jaxbil.run_experiment(config, tmp_path / "run")
    assert run.table.query("source == 'main'")[["on_usps", "O_as_0", "S_as_5"]].min().tolist() == [1, 1, 1]
    exact = run.tables["tests"].set_index("measure").loc["exact"]
    assert (exact["similar"] > exact["dissimilar"] + 0.3, exact["p_permutation"] < 0.01) == (True, True)
    forms = [run.model(source=source, regime="full").interaction() for source in ("main", "letters")]
    np.testing.assert_allclose(run.analysis["exact_letters"][0], jaxbil.similarity(*forms), atol=1e-5)

    first_seed = run.tables["tests"]
    grown = jaxbil.run_experiment(config.replace(seeds=(1, 2)), tmp_path / "run")
    pd.testing.assert_frame_equal(grown.tables["tests"].query("seed == 1"), first_seed)
    assert grown.analysis["exact_letters"].shape == (2, 10, 26)
