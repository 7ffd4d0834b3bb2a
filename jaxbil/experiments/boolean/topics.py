"""The paper's experiments, and three beyond it: for each its protocol, its claims and its figures.

A claim's `value` is a pandas expression over runs.csv, on the rows that `where` picks.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from jaxbil.analysis.claims import Claim
from jaxbil.experiments.boolean.config import BooleanConfig


@dataclasses.dataclass(frozen=True)
class Check:
    """With `pooled`, the claim is about the mean over nets, such as a rate of success."""

    label: str
    statement: str
    measure: str
    value: str
    where: str = "~diverged"
    published: float | None = None
    above: float | None = None
    below: float | None = None
    pooled: bool = False
    table: str = ""

    def claim(self, tables: Mapping[str, pd.DataFrame], differences: tuple[str, ...]) -> Claim:
        try:
            values = tables[self.table].query(self.where).eval(self.value).astype(float)
        except (KeyError, pd.errors.UndefinedVariableError):  # this grid did not measure it
            values = pd.Series([], dtype=float)
        fields = {key: getattr(self, key) for key in ("label", "statement", "measure", "published", "above", "below")}
        return Claim(**fields, values=[values.mean()] if self.pooled else values, differences=differences)


@dataclasses.dataclass(frozen=True)
class Plot:
    """Columns against `x`, with a panel for each value of `split`; or with one column, a line for each."""

    title: str
    x: str
    columns: Sequence[str]
    split: str | None = None
    table: str = ""
    dots: bool = False


@dataclasses.dataclass(frozen=True)
class Topic:
    title: str
    protocol: Mapping[str, Any]
    columns: Sequence[str]
    checks: Sequence[Check]
    plots: Sequence[Plot] = ()
    recovers: bool = False

    def judge(self, config: BooleanConfig, table: pd.DataFrame, tables: Mapping[str, pd.DataFrame]) -> list[Claim]:
        if config.formula is not None:
            return []
        protocol = BooleanConfig(**self.protocol)
        # More values along an axis take nothing from the protocol, and the paper trains with and without an embedding.
        changed = [
            key
            for key, wanted in protocol
            if key not in ("topic", "seeds", "embedding")
            and not (
                set(wanted) <= set(getattr(config, key))
                if isinstance(wanted, tuple)
                else wanted == getattr(config, key)
            )
        ]
        differences = [f"{key} is {getattr(config, key)}, not {getattr(protocol, key)}" for key in changed]
        differences += [f"{len(config.seeds)} of the {len(protocol.seeds)} seeds needed"] * (
            len(config.seeds) < len(protocol.seeds)
        )
        return [check.claim({"": table, **tables}, tuple(differences)) for check in self.checks]


def _patterns(side: str, suffix: str = "") -> list[str]:
    return [f"{side}_{name}{suffix}" for name in ("4P", "3P1N", "2P2N", "1P3N", "4N")]


_TEN = {"seeds": range(10)}
_D = {**_TEN, "sampler": "paper", "learning_rate": 1e-3}  # appendix D
_CLAUSES = (2, 4, 8, 12, 16, 20, 24, 28, 32, 40, 48, 64)
# The paper gives no batch size for Figure 1.
_FIGURE_1 = {
    **_TEN,
    "family": "pairs",
    "hidden": 16,
    "examples": 30_000,
    "learning_rate": 0.01,
    "epochs": 2000,
    "batch_size": 2000,
}
_PER_CLAUSE = "rows per clause"

TOPICS = {
    "recovery": Topic(
        "The formula back from the net",
        {},
        ["exact", "clauses_found", "exact_from_codes", "clauses_found_from_codes", "agreement"],
        [],
        [
            Plot("Formulas recovered exactly", "clauses", ["exact", "exact_from_codes"], "family"),
            Plot("Clauses found", "clauses", ["clauses_found", "clauses_found_from_codes"], "family"),
        ],
        recovers=True,
    ),
    "pairs": Topic(
        "Pairwise ANDs",
        _FIGURE_1,
        ["code_size", "code_overlap", "uncoded", "negative_bias", "paired"],
        [
            Check("Fig. 1", "Every clause has a code", "clauses without one", "uncoded", published=0, below=0.5),
            Check(
                "Fig. 1",
                "Positive witnesses have negative biases",
                "% of them",
                "100 * negative_bias",
                published=100,
                above=90,
            ),
            Check(
                "Fig. 1",
                "Negative witnesses compute XOR",
                "1P1N rows ÷ chance",
                "negative_1P1N / negative_1P1N_by_chance",
                above=1,
            ),
            Check(
                "Fig. 2", "Column correlation finds the pairs", "% of variables", "100 * paired", above=95, pooled=True
            ),
        ],
    ),
    "pair_recovery": Topic(
        "Pairs from column correlation",
        {
            **_TEN,
            "family": "pairs",
            "clauses": (8, 16),
            "hidden": (16, 32),
            "examples": (128, 1024, 8192),
            "learning_rate": 0.01,
        },
        ["paired", "all_paired"],
        [
            Check(
                "Fig. 2",
                "With low test error, the pairs are found",
                "% of variables, in nets above 99%",
                "100 * paired",
                "accuracy > 0.99",
                above=95,
                pooled=True,
            ),
            Check(
                "Fig. 2",
                "With high test error, they are not",
                "% of variables, in nets below 90%",
                "100 * paired",
                "accuracy < 0.9",
                below=95,
                pooled=True,
            ),
        ],
        [
            Plot("Figure 2, by width", "examples", ["accuracy", "paired"], "hidden"),
            Plot("Figure 2, by formula size", "examples", ["accuracy", "paired"], "clauses"),
        ],
    ),
    "embeddings": Topic(
        "Codes behind an embedding",
        {**_FIGURE_1, "embedding": ("identity", "hadamard", "random")},
        ["positive_aligned", "aligned_raw", "positive_aligned_by_chance", "paired"],
        [
            Check(
                "Fig. 3",
                f"W1 C0 shows the pairs: {name}",
                "% of variables paired",
                "100 * paired",
                f"embedding == '{name}'",
                above=95,
                pooled=True,
            )
            for name in ("identity", "hadamard", "random")
        ],
    ),
    "emergence": Topic(
        "Codes during training",
        {**_D, "clauses": 4, "epochs": 20, "patience": None},
        ["positive_4P", "negative_1P3N", "negative_2P2N"],
        [
            Check(
                "Fig. 4",
                "4P starts at chance",
                _PER_CLAUSE,
                "positive_4P",
                "epoch == 0",
                1,
                0.5,
                1.5,
                True,
                "emergence",
            ),
            Check(
                "Fig. 4",
                "4P is established by epoch 2",
                "4P rows ÷ chance",
                "positive_4P / positive_4P_by_chance",
                "epoch == 2",
                above=2,
                table="emergence",
            ),
            Check(
                "Fig. 4",
                "Negative witnesses end in 3N1P",
                "3N1P rows ÷ 2P2N rows",
                "negative_1P3N / negative_2P2N",
                above=1,
            ),
        ],
        [
            Plot(f"{side.capitalize()} witnesses", "epoch", _patterns(side), table="emergence")
            for side in ("positive", "negative")
        ]
        + [Plot("Test error", "epoch", ["error"], table="emergence")],
    ),
    "scaling": Topic(
        "Scaling with the number of clauses",
        {**_D, "clauses": _CLAUSES, "hidden": (16, 32, 64)},
        ["train_error", "positive_4P", "positive_4P_by_chance", "packing_bound", "uncoded", "code_overlap"],
        [
            Check(
                "Fig. 5",
                "Two clauses get over 7 coding rows each",
                f"4P {_PER_CLAUSE}",
                "positive_4P",
                "hidden == 32 and clauses == 2",
                above=7,
                pooled=True,
            ),
            Check(
                "Fig. 5",
                "4P stays above chance at 64 clauses",
                "4P rows ÷ chance",
                "positive_4P / positive_4P_by_chance",
                "hidden == 32 and clauses == 64",
                above=1,
            ),
            Check(
                "D.1",
                "Codes saturate at the packing bound",
                f"4P {_PER_CLAUSE}, at 32 clauses and 32 neurons",
                "positive_4P",
                "hidden == 32 and clauses == 32",
                2,
                1.5,
                2.5,
                True,
            ),
            Check(
                "Fig. 12",
                "There is no error with half as many clauses as neurons",
                "training error, %",
                "100 * train_error",
                "2 * clauses <= hidden",
                below=0.5,
                pooled=True,
            ),
            Check(
                "Fig. 12",
                "Error sets in beyond as many clauses as neurons",
                "training error, %",
                "100 * train_error",
                "clauses > hidden",
                above=1,
                pooled=True,
            ),
            Check(
                "Fig. 15",
                "About half of the rows are positive",
                "%",
                "100 * positive_rows",
                published=50,
                above=40,
                below=60,
                pooled=True,
            ),
            Check(
                "Fig. 15",
                "With few clauses, positive rows have negative biases",
                "%, up to 8 clauses",
                "100 * negative_bias",
                "clauses <= 8",
                above=90,
                pooled=True,
            ),
            Check(
                "Fig. 16",
                "About half of the weights are positive",
                "%",
                "100 * positive_weights",
                published=50,
                above=45,
                below=55,
                pooled=True,
            ),
            Check(
                "Fig. 17",
                "With few clauses, negative rows favour 3N1P",
                "rows ÷ chance, up to 4 clauses",
                "negative_1P3N / negative_1P3N_by_chance",
                "clauses <= 4",
                above=1,
                pooled=True,
            ),
            Check(
                "Fig. 18",
                "Nets with errors have clauses without codes",
                "uncoded clauses, in nets above 2% error",
                "uncoded",
                "train_error > 0.02",
                above=1,
                pooled=True,
            ),
        ],
        [
            Plot("Figures 12 and 18: training error", "clauses", ["train_error"], "hidden"),
            Plot("Figures 5 and 13: positive witnesses", "clauses", _patterns("positive"), "hidden"),
            Plot("The same by chance", "clauses", _patterns("positive", "_by_chance"), "hidden"),
            Plot("Figure 14: 4P in each net", "clauses", ["positive_4P", "positive_4P_by_chance"], "hidden", dots=True),
            Plot("Figure 15: rows and biases", "clauses", ["positive_rows", "negative_bias"], "hidden"),
            Plot(
                "Figure 16: share of positive weights",
                "clauses",
                ["positive_weights", *(f"{s}_rows_{k}" for s in ("positive", "negative") for k in ("used", "unused"))],
                "hidden",
            ),
            Plot("Figure 17: negative witnesses", "clauses", _patterns("negative"), "hidden"),
            Plot("The same by chance", "clauses", _patterns("negative", "_by_chance"), "hidden"),
            Plot("Figure 18: clauses without a code", "clauses", ["uncoded"], "hidden"),
            Plot("Figure 19: size and overlap", "clauses", ["code_size", "code_overlap"], "hidden"),
        ],
    ),
    "width": Topic(
        "Scaling with the hidden layer",
        {**_D, "clauses": 64, "hidden": (16, 32, 64, 128), "epochs": 50},
        ["train_error", "positive_4P", "positive_4P_by_chance", "negative_1P3N", "negative_1P3N_by_chance"],
        [
            Check(
                "Fig. 6",
                "4P is above chance at every width",
                "rows ÷ chance",
                "positive_4P / positive_4P_by_chance",
                above=1,
            ),
            Check(
                "Fig. 6",
                "So is 3N1P in negative rows",
                "rows ÷ chance",
                "negative_1P3N / negative_1P3N_by_chance",
                above=1,
            ),
        ],
        [
            Plot(
                "Figure 6: codes",
                "hidden",
                ["positive_4P", "positive_4P_by_chance", "negative_1P3N", "negative_1P3N_by_chance"],
            ),
            Plot("Figure 6: training error", "hidden", ["train_error"]),
        ],
    ),
    "balance": Topic(
        "The balance of the classes",
        {**_D, "positives": (0.1, 0.3, 0.5, 0.7, 0.9)},
        ["positive_rows", "positive_4P"],
        [
            Check(
                "App. D",
                "With 90% positive examples, very few rows are negative",
                "% of rows",
                "100 - 100 * positive_rows",
                "positives == 0.9",
                below=25,
                pooled=True,
            )
        ],
        [Plot("Positive rows", "positives", ["positive_rows"])],
    ),
    "negated": Topic(
        "Clauses with a negated variable",
        {**_D, "family": "negated", "clauses": (2, 4, 8, 16, 32, 64), "hidden": 64},
        ["train_error", "positive_aligned", "positive_aligned_by_chance", "positive_4P", "positive_4P_by_chance"],
        [
            Check(
                "Fig. 21",
                "Aligned 3P1N is the code",
                "rows ÷ chance",
                "positive_aligned / positive_aligned_by_chance",
                above=1,
            ),
            Check(
                "Fig. 21",
                "4P is no commoner than chance",
                "rows ÷ chance",
                "positive_4P / positive_4P_by_chance",
                below=1.5,
                pooled=True,
            ),
        ],
        [
            Plot(
                "Figure 21",
                "clauses",
                [
                    "positive_aligned",
                    "positive_aligned_by_chance",
                    "positive_3P1N",
                    "positive_4P",
                    "positive_4P_by_chance",
                ],
            )
        ],
    ),
    "outputs": Topic(
        "Several outputs",
        {
            "family": "disjoint",
            "outputs": (2, 3, 4),
            "examples": 200_000,
            "epochs": 1000,
            "batch_size": 256,
            "seeds": range(2),
        },
        ["train_error", "positive_4P", "positive_4P_by_chance", "uncoded"],
        [
            Check("Fig. 10", "Two outputs are learnt", "both right, %", "100 * accuracy", "outputs == 2", 97.3, 95.3),
            Check(
                "Fig. 11", "Three outputs are learnt", "all right, %", "100 * accuracy", "outputs == 3", 95.05, 93.05
            ),
            Check(
                "App. C",
                "Four outputs fail about a third of the time",
                "all right, %",
                "100 * accuracy",
                "outputs == 4",
                66.7,
                55,
                80,
            ),
            Check(
                "App. C",
                "Each output has codes",
                "4P rows ÷ chance, first output",
                "positive_4P / positive_4P_by_chance",
                above=1,
            ),
        ],
    ),
    "and_or": Topic(
        "The bias of AND and of OR",
        {**_FIGURE_1, "family": ("pairs", "or"), "examples": 10_000},
        ["mean_bias", "largest_bias"],
        [
            Check(
                "Table 1",
                "AND has a clearly negative bias",
                "mean bias of positive witnesses",
                "mean_bias",
                "family == 'pairs'",
                -0.61,
                below=-0.2,
            ),
            Check(
                "Table 1",
                "OR has next to none",
                "mean bias of positive witnesses",
                "mean_bias",
                "family == 'or'",
                0.0079,
                -0.1,
                0.1,
            ),
        ],
    ),
    "cnf": Topic(
        "A CNF, learnt through De Morgan's law",
        {**_FIGURE_1, "family": "cnf_pairs", "examples": 40_000},
        ["positive_rows", "code_size", "uncoded", "exact"],
        [
            Check(
                "Fig. 22", "Most rows are negative witnesses", "%", "100 - 100 * positive_rows", above=50, pooled=True
            ),
            Check(
                "Fig. 22", "They code every negated clause", "clauses without a code", "uncoded", published=0, below=0.5
            ),
        ],
        recovers=True,
    ),
    "consecutive": Topic(
        "Four ones in a row",
        {
            "family": "consecutive",
            "inputs": 128,
            "hidden": 128,
            "examples": 10_000,
            "epochs": 20,
            "patience": None,
            "learning_rate": 0.01,
            "seeds": range(50),
        },
        ["coding_rows", "code_size", "code_overlap", "coding_share", "decoder_exact"],
        [
            Check(label, statement, measure, value, published=published, above=low, below=high, pooled=True)
            for label, statement, measure, value, published, low, high in (
                ("Table 2", "Many rows code each run", _PER_CLAUSE, "code_size", 12.77, 7.3, 18.2),
                ("Table 2", "Codes overlap little", "rows shared by two codes", "code_overlap", 2.35, None, 5.6),
                ("Table 2", "Coding rows give most of the signal", "%", "100 * coding_share", 63.93, 50, None),
                ("Table 2", "Coding rows have negative biases", "%", "100 * coding_negative_bias", 100, 95, None),
                ("Table 4", "The net has few false positives", "%", "100 * net_false_positives", 0.71, None, 1.4),
                ("Table 4", "The net has few false negatives", "%", "100 * net_false_negatives", 1.65, None, 2.4),
                (
                    "Table 4",
                    "The decoder has few false positives",
                    "%",
                    "100 * decoder_false_positives",
                    6.82,
                    None,
                    10.5,
                ),
                (
                    "Table 4",
                    "The decoder has few false negatives",
                    "%",
                    "100 * decoder_false_negatives",
                    7.66,
                    None,
                    9.6,
                ),
                ("Table 4", "The decoder finds the exact runs", "%", "100 * decoder_exact", 82.63, 79, None),
            )
        ],
    ),
    "bilinear": Topic(
        "Pairs from bilinear nets and from ReLU nets",
        {"family": "pairs", "model": ("bilinear", "relu"), "hidden": 16, "examples": 10_000, "seeds": range(100)},
        ["exact", "all_paired", "exact_from_codes"],
        [],
        recovers=True,
    ),
    "cascade": Topic(
        "Cascading disentanglement",
        {"family": "two_level", "model": "deep", "seeds": range(20)},
        ["features_found", "variables_grouped", "features_by_chance", "cascade_accuracy"],
        [],
    ),
}
