"""The grokking study's report."""

import dataclasses

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxbil.classifiers.figures.over_training import (
    SeedGroup,
    by_epoch,
    epoch_axis,
    groups_legend,
    seed_groups,
    spectra_over_training,
)
from jaxbil.classifiers.studies.grokking import LEARNED, GrokkingRecord
from jaxbil.classifiers.studies.images_page import BAND, by_group, divergence_warnings, means_by
from jaxbil.report.drawing import Figure, legend, tidy
from jaxbil.report.page import Page, Picture, Section, Table, Text, counted, number, provenance
from jaxbil.study.runs import Runs

_ACCURACY = (
    "A net gets two numbers, a and b, each as a one-hot vector, and gives a logit for each possible answer. Grokking "
    "is when it gets the held-out pairs right long after the training pairs. The table has means ± standard "
    f"deviations over seeds. A net has memorised, or generalised, from the first epoch at which it gets {LEARNED:.0%} "
    "of the training pairs, or of the held-out pairs. It has formed waves once its purity by wave, which the next "
    "section explains, stays above both its own at the start and that of a table of the training pairs. That is "
    "measured only at the kept epochs, so it is known to lie between two of them."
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

_STRUCTURE = {"fourier_share": "Fourier share", "wave_purity": "Purity by wave", "answer_purity": "Purity by answer"}

_BASELINE = {"color": "grey", "linestyle": ":"}
_PANELS_A_ROW = 4
_WAVES_DRAWN = 3
_EPOCH_TICKS = 5


def make_page(runs: Runs) -> Page:
    record = runs.record(GrokkingRecord)
    config = runs.config
    data = runs.results["data"]
    accuracy = Picture("accuracy", _accuracy_figure(record, config["modulus"]), "A line for each net.")
    by_frequency = "The Fourier share by frequency, for the first seed of each weight decay."
    waves = "For the first seed, at the lowest frequencies. A net need not use every frequency."
    return Page(
        title=f"Grokking addition modulo {config['modulus']}",
        subtitle=(
            f"{counted(len(runs), 'bilinear net')}, trained for {counted(config['epochs'], 'epoch')} on "
            f"{counted(data['train_examples'], 'pair')} and tested on the other {data['test_examples']:,}."
        ),
        opening=paragraphs(runs),
        warnings=_warnings(runs.table),
        sections=[
            Section("Accuracy", _ACCURACY, [accuracy, Table(_accuracy_table(_with_waves(runs.table, record)))]),
            Section(
                "Fourier structure",
                _SHARE,
                [
                    Text(_PURITY),
                    Picture("fourier", _structure_figure(record), BAND),
                    Table(_structure_table(runs.table, record)),
                    Picture("frequencies", _frequencies_figure(record), by_frequency),
                ],
            ),
            Section("Eigenvectors as waves", _WAVES, [Picture("waves", _waves_figure(record), waves)]),
            Section("Spectra over training", _SPECTRA, [Picture("spectra", _spectra_figure(record), BAND)]),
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


def paragraphs(runs: Runs) -> list[str]:
    """The strongest decay against none. Choosing the best one would be choosing on the held-out pairs."""
    record = runs.record(GrokkingRecord)
    means = means_by(runs.table, "weight_decay").sort_index()
    compared = means.loc[means.index[[-1, 0]].unique()]
    start = record.fourier.query("epoch == 0").mean()

    def in_both(column: str, spec: str) -> str:
        return " and ".join(f"{number(value, spec)} {_with(decay)}" for decay, value in compared[column].items())

    def baselines(column: str) -> str:
        return f"{start[column]:.2f} at the start and {record.lookup[column].item():.2f} for a table"

    nets = _with_waves(runs.table, record)[~runs.table["diverged"]]
    return [
        f"On the held-out pairs, the accuracy ends at {in_both('test_accuracy', '.1%')}; a random guess gets "
        f"{1 / runs.config['modulus']:.1%}.",
        " ".join(_course(nets[nets["weight_decay"] == decay], decay) for decay in compared.index)
        + f" To memorise is to get {LEARNED:.0%} of the training pairs right, and to generalise, of the held-out ones.",
        "The exact rule is a sum of waves. The purity by wave, which is 1 if each eigenvector has a single frequency, "
        f"ends at {in_both('wave_purity', '.2f')}, against {baselines('wave_purity')} that only stores the training "
        "pairs. A net has formed waves once it stays above both.",
        f"The waves' share of the logits is a weaker test, since that table already scores "
        f"{record.lookup['fourier_share'].item():.2f}. It ends at {in_both('fourier_share', '.2f')}.",
    ]


def _with(decay: float) -> str:
    return f"with weight decay {decay:g}" if decay else "without weight decay"


def _with_waves(table: pd.DataFrame, record: GrokkingRecord) -> pd.DataFrame:
    """Adds the two kept epochs between which a net's purity by wave passes both its controls for good, if it does."""
    table = table.assign(waves_after=np.nan, waves_by=np.nan)
    for member, rows in record.fourier.groupby("member"):
        purity = rows.set_index("epoch")["wave_purity"].sort_index()
        is_above = purity > max(purity.iloc[0], record.lookup["wave_purity"].item())
        if is_above.iloc[-1]:
            last_below = np.flatnonzero(~is_above)[-1]
            table.loc[member, ["waves_after", "waves_by"]] = purity.index[last_below : last_below + 2].to_numpy()
    return table


def _course(nets: pd.DataFrame, decay: float) -> str:
    """When these nets memorise, form waves and generalise."""

    def share(epochs: pd.Series) -> str:
        return f" ({epochs.count()} of {counted(len(epochs), 'net')})" * bool(epochs.isna().any())

    def learned(epochs: pd.Series, verb: str) -> str:
        return f"{verb} at epoch {_span(epochs)}{share(epochs)}" if epochs.count() else f"never {verb}"

    waves = f"form waves between epochs {_between(nets)}{share(nets['waves_by'])}"
    return (
        f"{_with(decay).capitalize()}, the nets {learned(nets['memorised_at'], 'memorise')}, "
        f"{waves if nets['waves_by'].count() else 'never form waves'}, "
        f"and {learned(nets['generalised_at'], 'generalise')}."
    )


def _span(epochs: pd.Series) -> str:
    return " to ".join(dict.fromkeys(f"{epoch:,.0f}" for epoch in (epochs.min(), epochs.max())))


def _between(nets: pd.DataFrame) -> str:
    return f"{nets['waves_after'].min():,.0f} and {nets['waves_by'].max():,.0f}"


def _accuracy_table(table: pd.DataFrame) -> pd.DataFrame:
    def when(epochs: pd.Series, span: str) -> str:
        return f"{span} ({epochs.count()} of {len(epochs)})" if epochs.count() else "never"

    def moments(nets: pd.DataFrame) -> dict[str, str]:
        cells = {
            "Memorised at epoch": when(nets["memorised_at"], _span(nets["memorised_at"])),
            "Waves formed between epochs": when(nets["waves_by"], _between(nets)),
            "Generalised at epoch": when(nets["generalised_at"], _span(nets["generalised_at"])),
        }
        return dict.fromkeys(cells, "diverged") if nets["diverged"].all() else cells

    rows = by_group(table, {"weight_decay": "Decay"}, {"train_accuracy": "Training, %", "test_accuracy": "Held out, %"})
    return rows.join(pd.DataFrame(moments(nets) for _, nets in table.groupby("weight_decay", sort=False)))


def _structure_table(table: pd.DataFrame, record: GrokkingRecord) -> pd.DataFrame:
    # Each seed starts from the same weights at every decay, and counts once.
    start = record.fourier.query("epoch == 0").join(table["seed"], on="member").drop_duplicates("seed")
    stages = [
        start.assign(weights="At the start"),
        record.lookup.assign(weights="A table of the training pairs"),
        table.assign(weights=[f"Trained, decay {decay:g}" for decay in table["weight_decay"]]),
    ]
    return by_group(pd.concat(stages), {"weights": "Weights"}, _STRUCTURE)


def _warnings(table: pd.DataFrame) -> list[str]:
    return divergence_warnings(
        [f"seed {row.seed} {_with(row.weight_decay)}" for row in table[table["diverged"]].itertuples()]
    )


def _accuracy_figure(record: GrokkingRecord, modulus: int) -> Figure:
    """A line for each net: a mean over seeds would blur a sudden rise."""
    figure = Figure(10, 3.5)
    groups = _seed_groups(record)
    panels = {"train_accuracy": "Accuracy on the training pairs", "test_accuracy": "Accuracy on the held-out pairs"}
    for axes, (metric, title) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        curves = 100 * record.history[metric]
        epochs = 1 + np.arange(curves.shape[1])
        for group in groups:
            axes.plot(epochs, curves[np.isin(record.finished, group.members)].T, color=group.colour, linewidth=0.9)
        axes.axhline(100 / modulus, label="a random guess", **_BASELINE)
        epoch_axis(axes, record.fourier["epoch"].unique())
        tidy(axes, title, "Epoch", "%")
    legend(figure.axes[1], loc="upper left")
    groups_legend(figure, groups)
    return figure


def _structure_figure(record: GrokkingRecord) -> Figure:
    figure = Figure(10, 3.5)
    groups = _seed_groups(record)
    for axes, (column, title) in zip(figure.subplots(1, 3, sharey=True), _STRUCTURE.items(), strict=True):
        by_epoch(axes, record.fourier, column, groups)
        axes.axhline(record.lookup[column].item(), label="a table of the training pairs", **_BASELINE)
        axes.set_ylim(0, 1)
        tidy(axes, title, "Epoch", "")
    legend(figure.axes[-1], loc="upper left")
    groups_legend(figure, groups)
    return figure


def _frequencies_figure(record: GrokkingRecord) -> Figure:
    """For each setting's first seed."""
    groups = _seed_groups(record)
    shares = 100 * record.shares[[_first_row(record, group) for group in groups]]
    epochs = pd.unique(record.fourier["epoch"])
    ticks = np.unique(np.linspace(0, len(epochs) - 1, _EPOCH_TICKS).round().astype(int))
    extent = (-0.5, len(epochs) - 0.5, 0.5, shares.shape[-1] + 0.5)
    most = np.nan_to_num(shares).max()

    rows = -(-len(groups) // _PANELS_A_ROW)
    figure = Figure(10, 3 * rows)
    for place, (group, by_frequency) in enumerate(zip(groups, shares, strict=True)):
        axes = figure.add_subplot(rows, min(len(groups), _PANELS_A_ROW), place + 1)
        image = axes.imshow(by_frequency.T, "Blues", vmin=0, vmax=most, origin="lower", aspect="auto", extent=extent)
        axes.set_xticks(ticks, [f"{epoch:,}" for epoch in epochs[ticks]])
        axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set(title=group.label, xlabel="Epoch", ylabel="" if place % _PANELS_A_ROW else "Frequency")
    figure.colorbar(image, ax=figure.axes, label="% of the logits' power")
    return figure


def _waves_figure(record: GrokkingRecord) -> Figure:
    """For the first seed: its start, and its end at each setting."""
    groups = _seed_groups(record)
    rows = {"At the start": (record.vectors[0, 0], "grey")}
    for group in groups:
        rows[group.label or "At the end"] = (record.vectors[_first_row(record, group), 1], group.colour)
    drawn = min(_WAVES_DRAWN, record.vectors.shape[2])

    figure = Figure(10, 1.25 * len(rows) + 0.7)
    grid = figure.subplots(len(rows), drawn, sharex=True, sharey=True, squeeze=False)
    for panels, (label, (vectors, shade)) in zip(grid, rows.items(), strict=True):
        for axes, vector in zip(panels, vectors, strict=False):
            _both_halves(axes, vector, shade)
        panels[0].set_ylabel(label)
    for frequency, (top, bottom) in enumerate(zip(grid[0], grid[-1], strict=True), 1):
        top.set_title(f"Frequency {frequency}")
        bottom.set_xlabel("The value of a, then that of b")
    return figure


def _spectra_figure(record: GrokkingRecord) -> Figure:
    return spectra_over_training(dataclasses.replace(record.spectra, members=_named_members(record)))


def _both_halves(axes: Axes, vector: np.ndarray, shade: str) -> None:
    p = len(vector) // 2
    gap = max(2, p // 6)
    for start, half in ((0, vector[:p]), (p + gap, vector[p:])):
        axes.plot(start + np.arange(p), half, color=shade, marker=".", markersize=3, linewidth=1)
    axes.set_xticks([0, p // 2, p + gap, p + gap + p // 2], ["a = 0", f"{p // 2}", "b = 0", f"{p // 2}"])
    tidy(axes, "", "", "")


def _seed_groups(record: GrokkingRecord) -> list[SeedGroup]:
    return seed_groups(_named_members(record), record.finished.tolist())


def _named_members(record: GrokkingRecord) -> pd.DataFrame:
    members = record.spectra.members
    return pd.DataFrame({"seed": members["seed"], "Decay": members["weight_decay"].map("{:g}".format)})


def _first_row(record: GrokkingRecord, group: SeedGroup) -> int:
    return record.finished.tolist().index(group.members[0])
