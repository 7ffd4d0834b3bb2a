"""The circuits report."""

import pandas as pd

from jaxbil.language.circuits.claims import is_published_sae
from jaxbil.language.circuits.columns import R_FIT, R_LINEAR
from jaxbil.language.circuits.config import FEATURES_FILE
from jaxbil.language.circuits.pages.checks import fit_note, left_out_sections, outlier_notes, warnings
from jaxbil.language.circuits.pages.directions import direction_opening, direction_sections, findings, overview
from jaxbil.language.circuits.pages.explorer import labelled_features
from jaxbil.language.circuits.pages.features import circuit_sections, opening, scored
from jaxbil.language.circuits.record import MOST_OUTPUTS, CircuitAnalysis
from jaxbil.language.left_out import chat_notes, repeat_notes
from jaxbil.report.page import PAPER_CREDIT, Page, provenance, short_name
from jaxbil.study.runs import Runs

_FILES = {
    "model": "Model",
    "dataset": "Text",
    "sae_out": "Output SAE",
    "sae_in": "Input SAE",
    "directions": "Directions",
    "attribution": "Attribution",
    "fit": "Fit",
    "train_text": "Training text",
}


def make_page(runs: Runs) -> Page:
    config = runs.config
    analysis = runs.record(CircuitAnalysis)
    row = runs.table.iloc[0]
    model = runs.results["model"]
    read = _how_much_was_read(runs)
    if analysis.has_directions:
        subtitle = f"Measured {read}"
        found = direction_opening(analysis)
        sections = direction_sections(analysis, row)
    else:
        subtitle = " ".join(
            filter(None, [f"{row.features:,} output features, {read}", *_last_only(analysis), fit_note(row)])
        )
        found = opening(analysis)
        sections = circuit_sections(analysis, row, config, model.get("transcoder", False))
    return Page(
        title=f"Circuits in layer {config['layer']} of {short_name(config['model'])}",
        subtitle=subtitle,
        opening=[*found, *_chat_notes(runs), *outlier_notes(analysis, row)],
        warnings=[*model["warnings"], *warnings(analysis, row)],
        source=PAPER_CREDIT,
        claims=runs.results["claims"] if is_published_sae(config["sae_out"]) else [],
        sections=[*sections, *left_out_sections(analysis, row, runs.results["data"].get("census"))],
        facts={**_files(runs), **provenance(runs.results)},
        csv_files={FEATURES_FILE: labelled_features(analysis)},
    )


def summary(runs: Runs) -> pd.DataFrame:
    analysis = runs.record(CircuitAnalysis)
    if analysis.has_directions:
        return overview(analysis)
    thresholds = analysis.thresholds
    by_rank = thresholds.pivot(index=["rank", "features"], columns="statistic", values="value")
    cells = by_rank[["mean", "median", "above 0.75"]].rename(columns={"mean": "mean r"})
    if analysis.is_fitted:
        cells["linear map"] = analysis.features[R_LINEAR].mean()
        cells["whole fit"] = analysis.features[R_FIT].mean()
    return cells.map("{:.3f}".format).reset_index()


def paragraphs(runs: Runs) -> list[str]:
    analysis = runs.record(CircuitAnalysis)
    row = runs.table.iloc[0]
    if analysis.has_directions:
        found = [
            text for feature in analysis.features["feature"][:MOST_OUTPUTS] for text in findings(analysis, feature)
        ]
        found.append(f"Measured {_how_much_was_read(runs)}")
    else:
        found = [*(opening(analysis) if len(scored(analysis.features)) else []), *_last_only(analysis)]
    repeats = repeat_notes(runs.results["data"].get("census"))
    return list(filter(None, [*found, fit_note(row), *_chat_notes(runs), *outlier_notes(analysis, row), *repeats]))


def _how_much_was_read(runs: Runs) -> str:
    data = runs.results["data"]
    read, documents = runs.results["steps"], data["documents"]
    where = f"on {runs.table['tokens'][0]:,} tokens of {short_name(data['name'])}"
    if read >= documents:
        return f"{where}, in all {documents:,} documents that were to be analysed."
    return (
        f"{where}, in {read:,} of its {documents:,} held-out documents, drawn at random. By then no nonlinear share's "
        f"interval was wider than ±{100 * runs.config['precision']:g} points; --precision 0 reads them all."
    )


def _last_only(analysis: CircuitAnalysis) -> list[str]:
    """For an SAE's features, which have no other choice of positions in a run."""
    return [] if analysis.positions is None else ["Only the last token of each document counts for them."]


def _chat_notes(runs: Runs) -> list[str]:
    return chat_notes(runs.results["data"].get("census"), "analysed")


def _files(runs: Runs) -> dict[str, str]:
    """A run of format 1 lacks some of these keys."""
    named = {title: runs.config[key] for key, title in _FILES.items() if runs.config.get(key)}
    return {**named, "SAEs": "trained by this run, in its models folder"} if runs.config.get("train_saes") else named
