"""The transfer study's report."""

import pandas as pd

from jaxbil.classifiers.studies.images_page import by_group, image_page, mean_with_interval, means_by
from jaxbil.classifiers.studies.transfer import SIMILAR, TransferRecord, rank_column
from jaxbil.report.drawing import Figure, colour, gallery, heatmap, legend, tidy
from jaxbil.report.page import Page, Picture, Section, Table, number, short_name, spread
from jaxbil.study.runs import Runs

_MEASURES = {"exact": "QFS, exact (Eq. 6)", "published": "QFS, as published", "cosine": "Cosine baseline"}


def make_page(runs: Runs) -> Page:
    record = runs.record(TransferRecord)
    digit_models = runs.table[runs.table["source"] != "letters"]
    letters = by_group(
        digit_models,
        {"source": "Trained on", "regime": "Regime"},
        {f"{b}_as_{a}": f"{b} as {a}, %" for a, b in SIMILAR},
    )
    columns = [f"{sign}{place}" for sign in "+-" for place in range(1, record.pictures.shape[1] // 2 + 1)]
    sheet = gallery(
        record.pictures.reshape(3, -1, *runs.results["data"]["image_shape"]),
        ["digit 0", "letter O", "letter X"],
        columns,
    )
    cosines = by_group(
        record.cosines, {"place": "Picture (positive, then negative)"}, {"0O": "0 and O", "0X": "0 and X"}
    )
    sections = [
        Section(
            "Accuracy across data sets",
            "The reproduction study's Tables 7 to 9. Every image is centred by its mass. USPS is enlarged to the whole "
            "frame, as it is there, and also to MNIST's 20-pixel box.",
            [Table(summary(runs)), Table(letters)],
        ),
        Section(
            "Quadratic Form Similarity",
            "Exact is Eq. 6 over the pixels. As published, it is Appendix G's formula on 20 embedding-basis "
            "eigenvalues and their pixel pictures, which are not orthogonal. The t-test is the reproduction study's, "
            "of 4 pairs against 8; the permutation test matches the four digits with any letters. Each p is the "
            "largest over seeds, and ranks are among all letters (Table 10). The models of one seed start from the "
            "same embedding.",
            [
                Table(_tests(record.tests)),
                Picture(
                    "similarity",
                    _matrices(record, runs.results["data"]["classes"]),
                    "The reproduction study's Figures 18 and 20. Means over seeds.",
                ),
                Picture(
                    "by_rank",
                    _by_rank(record.by_rank),
                    "The reproduction study's Figure 19, with 90% t intervals over pairs.",
                ),
            ],
        ),
        Section(
            "Eigenvectors of 0, O and X",
            "The reproduction study's Figure 17 and Table 11: each picture of the digit, and its best |cos| among the "
            "letter's ten.",
            [Picture("zero_o_x", sheet, "Pixel pictures, for the last seed."), Table(cosines)],
        ),
    ]
    return image_page(runs, "Transfer from models trained", _opening(runs, record), sections)


def summary(runs: Runs) -> pd.DataFrame:
    config = runs.config
    table = runs.table[runs.table["source"] != "letters"]
    measures = {
        "on_main": "On main, %",
        "on_digits": "On digits, %",
        "on_usps": "On USPS, %",
        "on_usps_box": "On USPS in the box, %",
    }
    sources = {"main": f"main ({short_name(config['dataset'])})", "digits": f"digits ({short_name(config['digits'])})"}
    named = table.replace({"source": sources})
    return by_group(named, {"source": "Trained on", "regime": "Regime"}, measures)


def _opening(runs: Runs, record: TransferRecord) -> list[str]:
    config = runs.config
    means = means_by(runs.table[runs.table["source"] == "main"], "regime")
    full = means.loc["full"]
    plain = (
        f" Without regularisation, they get {means.loc['none', 'on_usps']:.1%} on USPS."
        if "none" in means.index
        else ""
    )
    exact = record.tests[record.tests["measure"] == "exact"]
    pairs = ", ".join(f"{digit} and {letter}" for digit, letter in SIMILAR)
    return [
        f"Regularised models get {full['on_main']:.1%} of their own test images right, {full['on_digits']:.1%} of "
        f"{short_name(config['digits'])} and {full['on_usps']:.1%} of USPS; a random guess gets "
        f"{1 / len(runs.results['data']['classes']):.1%}.{plain}",
        f"Digits and letters that look alike ({pairs}) have a Quadratic Form Similarity of "
        f"{number(exact['similar'].mean(), '.2f')}, against {number(exact['dissimilar'].mean(), '.2f')} for "
        "pairs that do not.",
    ]


def _tests(tests: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "Measure": _MEASURES[measure],
            "Similar": spread(rows["similar"], 3),
            "Dissimilar": spread(rows["dissimilar"], 3),
            "p, t-test": number(rows["p_t_test"].max(), ".1e"),
            "p, permutation": number(rows["p_permutation"].max(), ".1e"),
            **{
                f"Rank of {letter} for {digit}": number(rows[rank_column(digit + letter)].mean(), ".1f")
                for digit, letter in SIMILAR
            },
        }
        for measure, rows in tests.groupby("measure", sort=False)
    )


def _matrices(record: TransferRecord, digits: list[str]) -> Figure:
    figure = Figure(10, 8.6)
    panels = figure.subplots(3, 2, width_ratios=[1, 2.4])
    for (left, right), (measure, title) in zip(panels, _MEASURES.items(), strict=True):
        similarities = getattr(record, measure)
        heatmap(left, similarities.digits.mean(0), f"{title}: digits", digits, digits)
        heatmap(right, similarities.letters.mean(0), f"{title}: letters", digits, record.letters)
        left.set(xlabel="Other writers' digit", ylabel="Digit")
        right.set(xlabel="Letter")
    return figure


def _by_rank(table: pd.DataFrame) -> Figure:
    figure = Figure(10, 3.4)
    for axes, (measure, values) in zip(figure.subplots(1, 2, sharey=True), table.groupby("measure"), strict=True):
        for index, (kind, rows) in enumerate(values.groupby("kind", sort=False)):
            pairs = rows.groupby(["k", "pair"])["value"].mean().groupby("k")
            mean_with_interval(axes, pairs, colour(index), marker="o", label=kind)
        tidy(axes, _MEASURES[measure], "Eigenpairs kept", "Similarity")
        legend(axes)
    return figure
