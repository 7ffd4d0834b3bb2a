"""The report on a model's fits."""

import math

import pandas as pd

from jaxbil.language import left_out
from jaxbil.language.quadratic.approximation import STAND_INS
from jaxbil.language.quadratic.study import LAYERS_FILE, FitErrors, QuadraticAnalysis
from jaxbil.report.drawing import Figure, colour, tidy
from jaxbil.report.page import Page, Picture, Section, Table, number, provenance, short_name
from jaxbil.study.runs import Runs

_ROUNDING = 1e-7  # an exact fit is drawn here, since a logarithmic axis has no zero
POOR_FIT = 0.25  # of the variance, unexplained

_HEADINGS = {
    "unexplained": ("Unexplained: quadratic", ".3f"),
    "unexplained_linear": ("Unexplained: linear", ".3f"),
    "unexplained_mean": ("Unexplained: mean", ".3f"),
    "kl": ("KL: quadratic", ".4f"),
    "kl_linear": ("KL: linear", ".4f"),
    "kl_mean": ("KL: mean", ".4f"),
}


def make_page(runs: Runs) -> Page:
    config = runs.config
    analysis = runs.record(QuadraticAnalysis)
    tokens = runs.results["data"]["tokens"]
    text = runs.results["data"]["name"]
    layers = analysis.held_out.layers
    sections = [
        Section(
            "Each layer on held-out text",
            "Each MLP is compared with three stand-ins: its quadratic fit, the best linear map, and its mean output. "
            "“Unexplained” is the share of the MLP's output variance that a stand-in misses, on documents that the "
            f"fit has not seen. They have {tokens['held_out']:,} tokens, of which any outlying ones are left out. "
            "“KL” is how far the model's next-token probabilities "
            f"move when the stand-in replaces that one MLP, in nats a token, on about {config['kl_tokens']:,} of those "
            "tokens at most. Lower is better. All three are measured on the same tokens.",
            [Picture("layers", fit_errors(layers), "The vertical axes are logarithmic."), Table(_by_layer(layers))],
        ),
        _losses("The loss with MLPs replaced", analysis.held_out),
    ]
    warnings = [*_unread_texts(runs), *_warnings(layers)]
    csv_files = {LAYERS_FILE: layers}
    if (other := analysis.other) is not None:
        about = (
            f"A fit belongs to its text. These are the same fits on {tokens['other']:,} tokens of "
            f"{short_name(config['other_text'])}, without any document that they were fitted on."
        )
        picture = Picture("other_text", fit_errors(other.layers), "The vertical axes are logarithmic.")
        sections.append(Section("Each layer on the other text", about, [picture, Table(_by_layer(other.layers))]))
        sections.append(_losses("The loss with MLPs replaced, on the other text", other))
        warnings += _warnings(other.layers, " on the other text")
        csv_files[LAYERS_FILE] = layers.merge(other.layers.set_index("layer").add_prefix("other_").reset_index())
    if analysis.held_out.outliers is not None:
        sections.append(_left_out(analysis, runs.results["data"]))
    return Page(
        title=f"The MLPs of {short_name(config['model'])} as quadratic forms",
        subtitle=f"Fitted on {tokens['fit']:,} tokens of {short_name(text)}, and tested on {tokens['held_out']:,}.",
        opening=[_finding(layers), _effect_on_predictions(layers), *paragraphs(runs)],
        warnings=[*warnings, *([left_out.EARLIER_RULES] if analysis.held_out.outliers is None else [])],
        sections=sections,
        facts={"Model": config["model"], "Text": text, **provenance(runs.results)},
        csv_files=csv_files,
    )


def summary(runs: Runs) -> pd.DataFrame:
    return _by_layer(runs.record(QuadraticAnalysis).held_out.layers).drop(columns="Unexplained: mean")


def paragraphs(runs: Runs) -> list[str]:
    analysis = runs.record(QuadraticAnalysis)
    data = runs.results["data"]
    found = [
        *_unread_texts(runs),
        *left_out.chat_notes(data.get("census"), "drawn"),
        *left_out.chat_notes(data.get("other_census"), "of the other text"),
        *_outlier_notes(analysis.held_out, data["tokens"]),
        *left_out.repeat_notes(data.get("census")),
    ]
    if analysis.other is None:
        return found
    return [f"The other text is {short_name(runs.config['other_text'])}. {_finding(analysis.other.layers)}", *found]


def _outlier_notes(errors: FitErrors, tokens: dict) -> list[str]:
    if (outliers := errors.outliers) is None or outliers.empty:
        return []
    by_layer = outliers.groupby("layer")["count"].sum()
    layer = by_layer.idxmax()
    where = f"In layer {layer} they are"
    if len(errors.layers) > 1:
        where = f"They occur in {len(by_layer)} of the {len(errors.layers)} layers, and most in layer {layer}:"
    return [
        f"Tokens with huge activations are left out of the fits and of these figures. {where} {by_layer[layer]:,} of "
        f"the {tokens['fit'] + tokens['held_out']:,} tokens that were fitted or held out "
        f"({left_out.named(outliers[outliers['layer'] == layer])})."
    ]


def _left_out(analysis: QuadraticAnalysis, data: dict) -> Section:
    tokens = data["tokens"]
    columns = {
        f"Of {tokens['fit']:,} fitted": (analysis.held_out.outliers, left_out.FITTED),
        f"Of {tokens['held_out']:,} held out": (analysis.held_out.outliers, left_out.MEASURED),
    }
    if analysis.other is not None:
        columns[f"Of {tokens['other']:,} in the other text"] = (analysis.other.outliers, left_out.MEASURED)
    found = pd.concat(
        table[table["text"] == text].assign(column=title)
        for title, (table, text) in columns.items()
        if table is not None
    )
    rows = []
    for layer, its_own in found.groupby("layer"):
        counts = {title: f"{its_own.loc[its_own['column'] == title, 'count'].sum():,}" for title in columns}
        rows.append({"Layer": layer, **counts, "Which tokens": left_out.named(its_own)})
    which = "The table counts the outlying ones, in each layer that has any." if rows else "These layers have none."
    about = (
        f"{left_out.about_documents(data['census'], 'drawn')} {left_out.RULE} Such tokens are never fitted, measured "
        f"or replaced. {which}"
    )
    return Section(left_out.TITLE, about, [Table(pd.DataFrame(rows))] if rows else [])


def _finding(layers: pd.DataFrame) -> str:
    where = f"In layer {layers['layer'][0]}" if len(layers) == 1 else f"At the median of {len(layers)} layers"
    return (
        f"{where}, the quadratic fit leaves {number(layers['unexplained'].median(), '.1%')} of the MLP's output "
        f"variance unexplained, and the best linear map {number(layers['unexplained_linear'].median(), '.1%')}."
    )


def _effect_on_predictions(layers: pd.DataFrame) -> str:
    kl = {column: _divergence(layers[column].median(), ".2g") for column in ("kl", "kl_linear", "kl_mean")}
    return (
        f"Replacing {'that' if len(layers) == 1 else 'one'} MLP by its fit moves the model's predictions by a "
        f"{'' if len(layers) == 1 else 'median '}KL divergence of {kl['kl']} nats a token, against {kl['kl_linear']} "
        f"for the linear map and {kl['kl_mean']} for the MLP's mean output."
    )


def _divergence(kl: float, spec: str = ".3f") -> str:
    """Rounding can leave that of an exact fit just below zero."""
    return number(0.0 if kl < 0 else kl, spec)


def _unread_texts(runs: Runs) -> list[str]:
    """A fit can be excellent on tokens that mean nothing to the model."""
    analysis = runs.record(QuadraticAnalysis)
    guessing = math.log(runs.results["data"].get("vocabulary", math.inf))
    return [
        f"The model's loss on {name} is {loss:.1f}, which is worse than guessing ({guessing:.1f}). Unless it is "
        "untrained, check that the tokenizer, and any token ids, are its own."
        for name, errors in (("this text", analysis.held_out), ("the other text", analysis.other))
        if errors is not None and (loss := errors.losses["real_loss"][0]) > guessing
    ]


def _warnings(layers: pd.DataFrame, where: str = "") -> list[str]:
    poor = layers["layer"][~(layers["unexplained"] <= POOR_FIT)].tolist()
    if not poor:
        return []
    return [
        f"The fit misses more than {POOR_FIT:.0%} of the variance{where} in these layers: "
        f"{', '.join(map(str, poor))}. Whatever is read from it there is a rough account."
    ]


def _by_layer(layers: pd.DataFrame) -> pd.DataFrame:
    cells = {
        title: [(_divergence if column.startswith("kl") else number)(value, spec) for value in layers[column]]
        for column, (title, spec) in _HEADINGS.items()
    }
    return pd.DataFrame({"Layer": layers["layer"], **cells})


def _losses(title: str, errors: FitErrors) -> Section:
    lines = []
    for (count, layers), rows in errors.losses.groupby(["replaced", "layers"], sort=False):
        cells = {f"Loss: {row.stand_in}": number(row.loss) for row in rows.itertuples()}
        cells.update({f"KL: {row.stand_in}": _divergence(row.kl) for row in rows.itertuples()})
        lines.append({"MLPs replaced": count, "Layers": layers if count <= 3 else _shortened(layers), **cells})
    about = f"The real model's next-token loss on these tokens is {number(errors.losses['real_loss'][0])}."
    if len(errors.layers) > 1:
        *fewer, _ = errors.losses["replaced"].unique()
        about += (
            f" The rows replace {', '.join(map(str, fewer))} and all {len(errors.layers)} of the fitted MLPs. Each was "
            "fitted on the real model's inputs, so errors compound."
        )
    about += " A quadratic can grow without bound on inputs that it has not seen: n/a means that it overflowed."
    return Section(title, about, [Table(pd.DataFrame(lines))])


def _shortened(layers: str) -> str:
    first, second, *_, last = layers.split()
    return f"{first} {second} … {last}"


def fit_errors(layers: pd.DataFrame) -> Figure:
    """By layer, the unexplained variance and the KL divergence of the quadratic fit and of its baselines."""
    figure = Figure(10.5, 3.6)
    variance, divergence = figure.subplots(1, 2)
    for axes, measure in ((variance, "unexplained"), (divergence, "kl")):
        for index, (name, ending) in enumerate(STAND_INS.items()):
            values = layers[measure + ending].clip(lower=_ROUNDING)
            axes.plot(layers["layer"], values, marker="o", markersize=4, color=colour(index), label=name)
        axes.set_yscale("log")
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    tidy(variance, "The MLP's output", "Layer", "Unexplained variance")
    tidy(divergence, "The model's predictions", "Layer", "KL divergence, nats a token")
    figure.legend(*variance.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure
