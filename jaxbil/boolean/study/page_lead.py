"""What the Boolean page says first: a paragraph for each measure that the run has, beside its baseline."""

import textwrap

import numpy as np
import pandas as pd

from jaxbil.boolean.formula import Formula
from jaxbil.boolean.study.net_section import varied_axes
from jaxbil.report.page import counted

_CNF_FAMILIES = ("cnf", "cnf_pairs")


def opening(table: pd.DataFrame, formula: str | None) -> list[str]:
    """`formula` is the user's own, if every net learnt that one."""
    nets = table[~table["diverged"]]
    paragraphs = [
        _cascade(nets),
        _recovery(nets, formula),
        _biases(nets),
        _decoder(nets),
        _pairs(nets),
        _codes(nets, formula),
        _accuracy(nets),
    ]
    return [paragraph for paragraph in paragraphs if paragraph]


def shortened_formula(text: str) -> str:
    return text if len(text) <= 200 else textwrap.wrap(text[:400], 200)[0] + " …"


def _measured(nets: pd.DataFrame, column: str) -> pd.DataFrame:
    """The nets that have this measure, with it as a number."""
    return nets.dropna(subset=column).astype({column: float}) if column in nets else nets[:0]


def _range(nets: pd.DataFrame, column: str, spec: str, noun: str) -> str:
    """A sentence on the settings at both ends, which a mean over the whole grid would hide."""
    keys = varied_axes(nets)
    if not keys:
        return ""
    settings = np.array([", ".join(f"{key} {row[key]}" for key in keys) for row in nets[keys].to_dict("records")])
    means = nets[column].groupby(settings, sort=False).mean()
    lowest = format(means.min(), spec)
    highest = format(means.max(), spec)
    if lowest == highest:
        return ""
    return f" The {noun} runs from {lowest} ({means.idxmin()}) to {highest} ({means.idxmax()})."


def _recovery(nets: pd.DataFrame, formula: str | None) -> str:
    nets = _measured(nets, "exact")
    if nets.empty:
        return ""
    text = f"The formula was recovered exactly from {nets['exact'].sum():.0f} of {counted(len(nets), 'net')}."
    text += _range(nets, "exact", ".0%", "rate")
    if len(read := _measured(nets, "exact_from_weights")):
        text += " That was by a search that runs the net on inputs of its choosing. From the weights alone,"
        text += f" {read['exact_from_weights'].sum():.0f} of {len(read)} come back."
    if len(read := _measured(nets, "exact_from_codes")):
        text += f" Merely grouping similar columns of the weights gets {read['exact_from_codes'].sum():.0f}."
    if formula:
        text += f" The search most often gives {shortened_formula(nets['recovered'].mode()[0])}"
    return text


def _cascade(nets: pd.DataFrame) -> str:
    nets = _measured(nets, "features_found")
    if nets.empty:
        return ""
    return (
        f"Of the features on the formula's lower level, {nets['features_found'].mean():.0%} were found in the first "
        f"layer; random pairs would match {nets['features_by_chance'].mean():.0%}."
    )


def _biases(nets: pd.DataFrame) -> str:
    nets = _measured(nets, "mean_bias")
    if not {"pairs", "or"} <= set(nets["family"]):
        return ""
    biases = nets.groupby("family")["mean_bias"].mean()
    return (
        f"The neurons that argue for true have a mean bias of {biases['pairs']:+.2f} in nets that learnt ANDs of "
        f"pairs, against {biases['or']:+.2f} in nets that learnt an OR."
    )


def _decoder(nets: pd.DataFrame) -> str:
    nets = _measured(nets, "decoder_exact")
    if nets.empty:
        return ""
    return (
        f"A decoder that reads only the codes finds exactly the runs of four in {nets['decoder_exact'].mean():.1%} of "
        f"the test inputs; never finding a run would be right in {1 - nets['positives'].mean():.1%}."
    )


def _pairs(nets: pd.DataFrame) -> str:
    nets = _measured(nets, "paired")
    if nets.empty:
        return ""
    chance = (1 / (nets["inputs"] - 1)).mean()
    return (
        f"Correlating the first layer's columns finds the partner of {nets['paired'].mean():.0%} of the variables; "
        f"chance finds {chance:.0%}.{_range(nets, 'paired', '.0%', 'share found')}"
    )


def _codes(nets: pd.DataFrame, formula: str | None) -> str:
    nets = _measured(nets, "positive_aligned")
    if nets.empty:
        return ""
    is_cnf = Formula.parse(formula).kind == "cnf" if formula else nets["family"].isin(_CNF_FAMILIES)
    nets = nets.assign(code=np.where(is_cnf, nets["negative_aligned"], nets["positive_aligned"]))
    chance = np.where(is_cnf, nets["negative_aligned_by_chance"], nets["positive_aligned_by_chance"])
    return (
        f"A clause's code is the neurons whose weights have its signs. Its mean size is {nets['code'].mean():.1f}; "
        f"random signs would give {chance.mean():.1f}.{_range(nets, 'code', '.1f', 'size')}"
    )


def _accuracy(nets: pd.DataFrame) -> str:
    """With several outputs, every combination of their values is as likely, and all must be right."""
    commoner = np.maximum(nets["positives"], 1 - nets["positives"])
    constant = np.where(nets["outputs"] > 1, 0.5 ** nets["outputs"], commoner).mean()
    return (
        f"The test accuracy is {nets['accuracy'].mean():.1%}; the best constant answer gets {constant:.1%}."
        f"{_range(nets, 'accuracy', '.1%', 'accuracy')}"
    )
