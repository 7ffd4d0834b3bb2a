"""The words with which the page names and defines the columns of a Boolean run."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import pandas as pd

from jaxbil.boolean.study.config import AXES
from jaxbil.boolean.study.problems import TEST_EXAMPLES


class Term(NamedTuple):
    """`unit` labels an axis that several columns share."""

    heading: str
    meaning: str
    unit: str = "Share"


_MINUS = "\N{MINUS SIGN}"
_PER_CLAUSE = "Neurons per clause"
_WITNESS = "A positive witness is a neuron whose output weight is positive, and a negative witness any other."
_PATTERN = (
    f"{_WITNESS} These count, per clause, those whose weights on the clause's variables have the given signs, in any "
    f"order. The paper writes the signs as P and N, so that +++{_MINUS} is 3P1N."
)
_ALIGNED = (
    "Per clause, the neurons with a positive output weight whose weights have the signs of the clause's literals."
)
_BY_CHANCE = "The same count for signs that are drawn independently, and are positive as often as the net's."
_SIGNS = (
    "The share of the first layer's weights that are positive: in all, or in one kind of witness on the variables "
    "that the formula uses, or on the others."
)
_METHODS = {
    "": ("by search", "a search that runs the net on inputs of its choosing, or a bilinear net's interaction matrix"),
    "_from_weights": ("from weights", "reading the weights, without running the net"),
    "_from_codes": ("from columns", "the baseline, which groups variables whose columns of weights look alike"),
}
_FAMILIES = {
    "random": "an OR of ANDs of four variables",
    "negated": "an OR of ANDs of four variables, of which one is negated",
    "mixed": "an OR of ANDs of one to four variables",
    "signed": "an OR of ANDs of one to four variables, half of them negated",
    "cnf": "an AND of ORs of one to four variables, half of them negated",
    "disjoint": "an OR of ANDs of four variables, with no variable twice",
    "pairs": "an OR of ANDs of two variables, with each variable once",
    "cnf_pairs": "an AND of ORs of two variables, with each variable once",
    "or": "one OR of all variables",
    "consecutive": "true for four ones in a row",
    "two_level": "an OR of ANDs of features, each of which is an AND of two variables",
    "given": "your own",
}

_TERMS = {
    "family": Term("Family", "The kind of formula."),
    "clauses": Term("Clauses", "How many the formula has. In an OR of ANDs, each AND is a clause."),
    "outputs": Term("Outputs", "How many formulas one net learns. The codes are those of the first."),
    "examples": Term("Training examples", "How many inputs the net is trained on."),
    "positives": Term("True examples", "The share of the examples on which the formula is true."),
    "model": Term("Model", "“relu” has one hidden layer of ReLUs and “deep” two. “bilinear” multiplies instead."),
    "hidden": Term("Neurons", "How many a hidden layer has."),
    "embedding": Term(
        "Embedding",
        "A fixed matrix before the first layer. “identity” changes nothing, “hadamard” is orthogonal, and “random” is "
        "Gaussian.",
    ),
    "seed": Term("Seed", "It picks the initial weights, the data, and any random formula."),
    "epoch": Term("Epoch", "Passes over the training examples."),
    "accuracy": Term("Test accuracy", f"The share of {TEST_EXAMPLES:,} fresh inputs that the net gets right."),
    "error": Term("Test error", f"The share of {TEST_EXAMPLES:,} fresh inputs that the net gets wrong."),
    "train_error": Term("Training error", "The share of its training examples that the net gets wrong."),
    "recovered": Term("Formula found", "What the search reads from the net. & is AND, | is OR, and ~ is NOT."),
    **{
        f"exact{ending}": Term(
            f"Exact {name}", f"Whether the true formula, or an equivalent, comes back from {method}.", "Share of nets"
        )
        for ending, (name, method) in _METHODS.items()
    },
    **{
        f"clauses_found{ending}": Term(
            f"Clauses {name}", "The share of the true clauses that each method finds.", "Share of clauses"
        )
        for ending, (name, _) in _METHODS.items()
    },
    "agreement": Term(
        "Agreement",
        "The share of inputs on which the net and the formula from the search agree, for the worst of several kinds "
        "of input.",
    ),
    "paired": Term(
        "Partners found",
        "The share of variables whose column of weights is most like that of the other variable in their clause.",
    ),
    "all_paired": Term(
        "All partners found", "Whether correlating the columns of weights pairs every variable rightly."
    ),
    "features_found": Term(
        "Features found", "The share of the formula's lower ANDs that are read from the first layer, with their signs."
    ),
    "variables_grouped": Term("Variables grouped", "The same share, if only an AND's variables must be right."),
    "features_by_chance": Term("Features by chance", "The share that as many random pairs of variables would match."),
    "cascade_accuracy": Term(
        "Accuracy of the reading", "The share of test inputs that the formula read from both layers gets right."
    ),
    "code_size": Term(
        "Code size",
        "A clause's code is the neurons that argue for it and whose weights have its signs. This is their mean number, "
        "among clauses that have any.",
        "Neurons",
    ),
    "code_overlap": Term("Code overlap", "The mean number of neurons that two clauses' codes share.", "Neurons"),
    "uncoded": Term(
        "Clauses without a code", "Those for which no neuron that argues for them has their signs.", "Clauses"
    ),
    "packing_bound": Term(
        "Packing bound", "The neurons per clause that fit if no two clauses share a weight.", _PER_CLAUSE
    ),
    "positive_aligned": Term("Matching neurons", _ALIGNED, _PER_CLAUSE),
    "positive_aligned_by_chance": Term("Matching neurons by chance", _BY_CHANCE, _PER_CLAUSE),
    "aligned_raw": Term(
        "Matching without the embedding",
        "The same count in the first layer as trained, with no embedding folded in.",
        _PER_CLAUSE,
    ),
    "positive_rows": Term("Positive witnesses", "The share of neurons whose output weight is positive."),
    "negative_bias": Term(
        "Negative biases", "The share of the neurons with a positive output weight whose bias is negative."
    ),
    "mean_bias": Term("Mean bias", "That of the neurons with a positive output weight."),
    "largest_bias": Term("Largest bias", "The largest absolute bias of a neuron with a positive output weight."),
    "positive_weights": Term("All weights", _SIGNS, "Share that is positive"),
    **{
        f"{side}_rows_{kind}": Term(
            f"{side.capitalize()} witnesses, {kind} variables", _SIGNS, "Share that is positive"
        )
        for side in ("positive", "negative")
        for kind in ("used", "unused")
    },
    "coding_rows": Term("Coding neurons", "How many neurons belong to the code of any clause.", "Neurons"),
    "coding_share": Term("Share from the code", "Of the push towards true on a run of four ones, what its code gives."),
    "decoder_exact": Term(
        "Decoder exact", "The share of test inputs in which the codes alone find exactly the runs of four ones."
    ),
}


def term(column: str) -> Term:
    """A column of the run's table, or of its table of training.

    >>> term("negative_2P_by_chance").heading
    'Negative witnesses ++ by chance'
    """
    pattern = re.fullmatch(r"(positive|negative)_(?:(\d+)P)?(?:(\d+)N)?(_by_chance)?", column)
    if pattern is None:
        return _TERMS[column]
    side, plus, minus, by_chance = pattern.groups()
    heading = f"{side.capitalize()} witnesses {'+' * int(plus or 0)}{_MINUS * int(minus or 0)}"
    return Term(f"{heading} by chance", _BY_CHANCE, _PER_CLAUSE) if by_chance else Term(heading, _PATTERN, _PER_CLAUSE)


def heading(column: str) -> str:
    return term(column).heading


def meanings(columns: Iterable[str], table: pd.DataFrame) -> dict[str, str]:
    """By heading. Columns with one definition share an entry."""
    headings: dict[str, list[str]] = {}
    for column in dict.fromkeys(columns):
        meaning = term(column).meaning
        if column == "family":
            meaning += "".join(f" “{family}” is {_FAMILIES[family]}." for family in table["family"].unique())
        headings.setdefault(meaning, []).append(heading(column))
    return {"; ".join(names): meaning for meaning, names in headings.items()}


def varied_axes(table: pd.DataFrame) -> list[str]:
    return [key for key in AXES if table[key].nunique() > 1]


def setting(row: Mapping[Any, Any] | pd.Series, keys: Iterable[str]) -> str:
    """A net's place in the grid.

    >>> setting({"hidden": 16, "seed": 0}, ["hidden", "seed"])
    'neurons 16, seed 0'
    """
    return ", ".join(f"{heading(key).lower()} {row[key]}" for key in keys)
