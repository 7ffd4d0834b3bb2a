"""The grokking study's report."""

import pandas as pd

from jaxbil.classifiers.studies import grokking_page_figures
from jaxbil.classifiers.studies.grokking import LEARNED, GrokkingRecord
from jaxbil.classifiers.studies.images_page import BAND, by_group, means_by
from jaxbil.report.page import Page, Picture, Section, Table, Text, counted, number, provenance
from jaxbil.study.runs import Runs

_ACCURACY = (
    "A net gets two numbers, a and b, each as a one-hot vector, and gives a logit for each possible answer. Grokking "
    "is when it gets the held-out pairs right long after the training pairs. The table has means ± standard "
    f"deviations over seeds. A net has memorised, or generalised, from the first epoch at which it gets {LEARNED:.0%} "
    "of the training pairs, or of the held-out pairs."
)
_SHARE = (
    "A net that has the rule treats all pairs with the same sum alike. Its logits are then a sum of waves in "
    "a + b minus the answer, one for each frequency. The Fourier share is the part of the logits' power, over all "
    "pairs, that lies in those waves. It is 1 for the exact rule. Memorising raises it too, so compare it with that "
    "of a table which stores the training pairs and knows no other."
)
_PURITY = (
    "Purity is the share of an eigenvector's power at its strongest frequency, as a mean that is weighted by the "
    "squared eigenvalues. By wave, the eigenvectors are those of the logits weighted by a cosine over the answers, "
    "and the exact rule scores 1. By answer, they are those of one logit. That tells less: frequencies of equal "
    "strength have equal eigenvalues, so their eigenvectors mix even in a net that has the rule."
)
_WAVES = (
    "Weight the logits by a cosine of frequency k over the answers, and take the eigenvector with the largest "
    "eigenvalue. If the net adds by that frequency, the vector is a wave with k periods over a, and again over b."
)
_SPECTRA = (
    "Each answer's logit, less the mean logit, is a quadratic form of the input. Its effective rank counts the "
    "eigenvalues that matter. The similarity is the cosine between two nets' outputs on Gaussian inputs. Every net "
    "ends at 1 with itself, so the dashed lines are the test: they rise as far as different seeds find one function."
)


def make_page(runs: Runs) -> Page:
    record = runs.record(GrokkingRecord)
    config = runs.config
    data = runs.results["data"]
    accuracy = Picture("accuracy", grokking_page_figures.accuracy(record, config["modulus"]), "A line for each net.")
    by_frequency = "The Fourier share by frequency, for the first seed of each weight decay."
    waves = "For the first seed, at the lowest frequencies. A net need not use every frequency."
    return Page(
        title=f"Grokking addition modulo {config['modulus']}",
        subtitle=(
            f"{counted(len(runs), 'bilinear net')}, trained for {counted(config['epochs'], 'epoch')} on "
            f"{counted(data['train_examples'], 'pair')} and tested on the other {data['test_examples']:,}."
        ),
        opening=findings(runs),
        warnings=_warnings(runs.table),
        sections=[
            Section("Accuracy", _ACCURACY, [accuracy, Table(_accuracy_table(runs.table))]),
            Section(
                "Fourier structure",
                _SHARE,
                [
                    Text(_PURITY),
                    Picture("fourier", grokking_page_figures.structure(record), BAND),
                    Table(_structure_table(runs.table, record)),
                    Picture("frequencies", grokking_page_figures.frequencies(record), by_frequency),
                ],
            ),
            Section("Eigenvectors as waves", _WAVES, [Picture("waves", grokking_page_figures.waves(record), waves)]),
            Section(
                "Spectra over training", _SPECTRA, [Picture("spectra", grokking_page_figures.spectra(record), BAND)]
            ),
        ],
        facts={
            "Model": f"One bilinear layer of width {config['width']}, with no embedding and no biases",
            "Training": f"Full-batch AdamW at a learning rate of {config['learning_rate']:g}, seeds {config['seeds']}",
            **provenance(runs.results),
        },
    )


def summary(runs: Runs) -> pd.DataFrame:
    measures = {
        "train_accuracy": "Training, %",
        "test_accuracy": "Held out, %",
        "fourier_share": "Fourier share",
        "wave_purity": "Purity by wave",
        "effective_rank": "Rank",
        "seed_similarity": "Seed similarity",
    }
    return by_group(runs.table, {"weight_decay": "Decay"}, measures)


def findings(runs: Runs) -> list[str]:
    """The strongest decay against none. Choosing the best one would be choosing on the held-out pairs."""
    record = runs.record(GrokkingRecord)
    means = means_by(runs.table, "weight_decay").sort_index()
    ends = means.loc[means.index[[-1, 0]].unique()]
    start = record.fourier.query("epoch == 0").mean()

    def at_ends(column: str, spec: str) -> str:
        return " and ".join(f"{number(value, spec)} {_with(decay)}" for decay, value in ends[column].items())

    def baselines(column: str) -> str:
        return f"{start[column]:.2f} at the start and {record.lookup[column].item():.2f} for a table"

    strongest = runs.table[(runs.table["weight_decay"] == ends.index[0]) & ~runs.table["diverged"]]
    return [
        f"On the held-out pairs, the accuracy ends at {at_ends('test_accuracy', '.1%')}; a random guess gets "
        f"{1 / runs.config['modulus']:.1%}. {_with(ends.index[0]).capitalize()}, "
        f"{_learned(strongest['memorised_at'], 'training')}, and {_learned(strongest['generalised_at'], 'held-out')}.",
        "The exact rule is a sum of waves. The purity by wave, which is 1 if each eigenvector has a single frequency, "
        f"ends at {at_ends('wave_purity', '.2f')}, against {baselines('wave_purity')} that only stores the training "
        "pairs.",
        f"The waves' share of the logits is a weaker test, since that table already scores "
        f"{record.lookup['fourier_share'].item():.2f}. It ends at {at_ends('fourier_share', '.2f')}.",
    ]


def _with(decay: float) -> str:
    return f"with weight decay {decay:g}" if decay else "without weight decay"


def _learned(epochs: pd.Series, pairs: str) -> str:
    goal = f"{LEARNED:.0%} of the {pairs} pairs"
    if not epochs.count():
        return f"no net reached {goal}"
    return f"{epochs.count()} of {counted(len(epochs), 'net')} reached {goal} at epoch {_span(epochs)}"


def _span(epochs: pd.Series) -> str:
    return " to ".join(dict.fromkeys(f"{epoch:,.0f}" for epoch in (epochs.min(), epochs.max())))


def _accuracy_table(table: pd.DataFrame) -> pd.DataFrame:
    def when(epochs: pd.Series) -> str:
        return f"{_span(epochs)} ({epochs.count()} of {len(epochs)})" if epochs.count() else "never"

    rows = by_group(table, {"weight_decay": "Decay"}, {"train_accuracy": "Training, %", "test_accuracy": "Held out, %"})
    for column, heading in {"memorised_at": "Memorised at epoch", "generalised_at": "Generalised at epoch"}.items():
        rows[heading] = [when(epochs) for _, epochs in table.groupby("weight_decay", sort=False)[column]]
    return rows


def _structure_table(table: pd.DataFrame, record: GrokkingRecord) -> pd.DataFrame:
    # Each seed starts from the same weights at every decay, and counts once.
    start = record.fourier.query("epoch == 0").join(table["seed"], on="member").drop_duplicates("seed")
    stages = [
        start.assign(weights="At the start"),
        record.lookup.assign(weights="A table of the training pairs"),
        table.assign(weights=[f"Trained, decay {decay:g}" for decay in table["weight_decay"]]),
    ]
    return by_group(pd.concat(stages), {"weights": "Weights"}, grokking_page_figures.STRUCTURE)


def _warnings(table: pd.DataFrame) -> list[str]:
    nets = [f"seed {row.seed} {_with(row.weight_decay)}" for row in table[table["diverged"]].itertuples()]
    return [f"Diverged, and left out of every figure: {'; '.join(nets)}. Try a lower learning rate."] if nets else []
