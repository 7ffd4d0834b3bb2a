"""The page's comparison of twins: transformers that differ only in their kind of MLP. `table` is the run's."""

import pandas as pd

from jaxbil.language.circuits import columns
from jaxbil.language.training.task import BILINEAR, MLPS
from jaxbil.report.drawing import Figure, colour, curves, legend, tidy
from jaxbil.report.page import Element, Picture, Section, Table, Text, counted, number, percent, spread

FEATURES_FILE = "twins-features.csv"

_DIGITS = 4  # of a loss
_FIT_COLUMNS = {
    "fit_unexplained": ("Fit, unexplained", ".1%"),
    "fit_unexplained_linear": ("Linear map, unexplained", ".1%"),
    "fit_kl": ("Fit, KL", ".4f"),
    "fit_kl_linear": ("Linear map, KL", ".4f"),
}
_VIEWS = {
    columns.WEIGHTS: "From the weights or the fit",
    columns.OWN: "In its own metric",
    columns.RANDOM: "Random pairs",
}


def title(mlp: str) -> str:
    return MLPS[mlp].title


def _losses(table: pd.DataFrame) -> pd.DataFrame:
    """[seeds, MLPs], and NaN where a member diverged."""
    return table.pivot(index="seed", columns="mlp", values="loss")[table["mlp"].unique()]


def _reference(table: pd.DataFrame) -> str:
    """The MLP that the others are set against."""
    finished = table.loc[~table["diverged"], "mlp"].tolist()
    return BILINEAR if BILINEAR in finished else finished[0]


def loss_table(table: pd.DataFrame, unigram_loss: float) -> pd.DataFrame:
    losses = _losses(table)
    reference = _reference(table)
    lines = []
    for mlp, rows in table.groupby("mlp", sort=False):
        difference = "" if mlp == reference else spread(losses[mlp] - losses[reference], _DIGITS)
        fit, linear = rows.reindex(columns=["fit_unexplained", "fit_unexplained_linear"]).mean()
        lines.append(
            {
                "MLP": title(mlp),
                "Parameters": f"{rows['parameters'].iloc[0]:,}",
                "Seeds": str(losses[mlp].count()),
                "Held-out loss": spread(losses[mlp], _DIGITS),
                f"Difference from {title(reference)}": difference,
                "Fit misses (linear map)": "" if pd.isna(fit) else f"{fit:.1%} ({linear:.1%})",
            }
        )
    baseline = {"MLP": "unigram baseline", "Held-out loss": number(unigram_loss, f".{_DIGITS}f")}
    return pd.DataFrame([*lines, baseline]).fillna("")


def verdicts(table: pd.DataFrame) -> list[str]:
    """For each MLP but the reference, whether its loss differs by more than the seeds' losses do."""
    losses = _losses(table)
    reference = _reference(table)
    return [_verdict(losses[[mlp, reference]].dropna()) for mlp in losses if mlp != reference]


def _verdict(pairs: pd.DataFrame) -> str:
    """`pairs` has the losses of an MLP and of the reference, for the seeds in which both finished."""
    name, reference = map(title, pairs.columns)
    if pairs.empty:
        return f"No seed finished for both {name} and {reference}, so they cannot be compared."
    differences = pairs.iloc[:, 0] - pairs.iloc[:, 1]
    mean = differences.mean()
    direction = "lower" if mean < 0 else "higher"
    found = f"The {name} twin's loss is {abs(mean):.{_DIGITS}f} nats a token {direction} than the {reference} twin's"
    if len(pairs) == 1:
        return f"{found}. One seed has no spread, so that may be chance. Add seeds to find out."
    deviation = pairs.std().max()
    agreeing = int((differences * mean > 0).sum())
    verdict = "exceeds" if abs(mean) > deviation else "does not exceed"
    return (
        f"{found} on average, and {direction} in {agreeing} of {counted(len(pairs), 'seed')}. That {verdict} the "
        f"seeds' spread, a standard deviation of {deviation:.{_DIGITS}f} for the twin that varies more."
    )


def loss_curves(table: pd.DataFrame, points: pd.DataFrame) -> Picture:
    """The curves nearly coincide, so a second panel has their differences."""
    reference = _reference(table)
    paired = points.merge(points[points["mlp"] == reference], "left", ["seed", "epoch"], suffixes=("", "_reference"))
    paired["difference"] = paired["valid_loss"] - paired["valid_loss_reference"]
    figure = Figure(9, 3)
    left, right = figure.subplots(1, 2)
    for mlp, rows in paired.groupby("mlp", sort=False):
        style = {"color": colour(list(MLPS).index(mlp)), "label": title(mlp)}
        curves(left, rows, "epoch", "valid_loss", **style)
        curves(right, rows, "epoch", "difference", **style)
    tidy(left, "", "Epoch", "Loss on some validation rows")
    tidy(right, "", "Epoch", f"Difference from {title(reference)}")
    legend(left)
    caption = (
        "Losses are in nats a token. The table has the mean ± the standard deviation over seeds, on all the validation "
        "text, and the bands span the seeds. A difference is between twins of one seed, which share their batches and "
        "the initial weights that they have in common. All have one learning rate, which is not tuned for each. "
        "What a quadratic fit and the best linear map miss is a share of the analysed MLP's variance."
    )
    return Picture("twins", figure, caption)


def circuits_section(table: pd.DataFrame, features: pd.DataFrame) -> Section:
    about = (
        "Each twin has its own SAEs. A bilinear MLP is exactly quadratic, and any other is read through a quadratic "
        f"fit on the training text. All of this is measured on the validation text, and {FEATURES_FILE} has the "
        "features of each MLP's first seed."
    )
    parts: list[Element] = []
    if "fit_tokens" in table:  # or else no twin with a fit was analysed
        fitted = table.dropna(subset="fit_tokens")
        cells = {label: [number(x, spec) for x in fitted[column]] for column, (label, spec) in _FIT_COLUMNS.items()}
        parts += [
            Text(
                "These are the share of the MLP's variance that a stand-in misses, and the KL divergence of the "
                "model's predictions with it in the MLP's place, in nats a token."
            ),
            Table(pd.DataFrame({"MLP": fitted["mlp"].map(title), "Seed": fitted["seed"], **cells})),
        ]
    if columns.share_column(2) in features:  # which needs the explorer
        lines = [
            {
                "MLP": title(mlp),
                "Seed": seed,
                "Features": rows[columns.share_column(2)].count(),
                **{label: percent(rows[columns.share_column(2, view)].median()) for view, label in _VIEWS.items()},
            }
            for (mlp, seed), rows in features.groupby(["mlp", "seed"], sort=False)
        ]
        parts += [
            Text(
                "This is the median feature's nonlinear share: the part of the variance that its best linear baseline "
                "leaves which two eigenpairs explain. Unlike r, it means the same with a fit and without."
            ),
            Table(pd.DataFrame(lines)),
        ]
    return Section("The twins' circuits", about, parts)
