"""The paper's experiments on clauses of four literals."""

from jaxbil.boolean.study.topics.topic import (
    BEYOND_CHANCE,
    PER_CLAUSE,
    TEN_SEEDS,
    UNTRAINED,
    Check,
    Control,
    Plot,
    Topic,
)


def _patterns(side: str, suffix: str = "") -> list[str]:
    return [f"{side}_{name}{suffix}" for name in ("4P", "3P1N", "2P2N", "1P3N", "4N")]


_APPENDIX_D = {**TEN_SEEDS, "sampler": "paper", "learning_rate": 1e-3}
_CLAUSES = (2, 4, 8, 12, 16, 20, 24, 28, 32, 40, 48, 64)
# A decoder that always answers alike has no errors of one kind.
_EITHER_ERROR = Control(
    "untrained nets, both errors together",
    value="100 * (decoder_false_positives + decoder_false_negatives)",
    untrained=True,
)

TOPICS = {
    "emergence": Topic(
        "Codes during training",
        {**_APPENDIX_D, "clauses": 4, "epochs": 20, "patience": None},
        ["positive_4P", "negative_1P3N", "negative_2P2N"],
        [
            Check(
                "Fig. 4",
                "4P starts at chance",
                PER_CLAUSE,
                "positive_4P",
                where="epoch == 0",
                published=1,
                above=0.5,
                below=1.5,
                pooled=True,
                during_training=True,
                control=Control("the nets after 20 epochs", where="epoch == 20"),
            ),
            Check(
                "Fig. 4",
                "4P is established by epoch 2",
                "4P rows ÷ chance",
                "positive_4P / positive_4P_by_chance",
                where="epoch == 2",
                above=2,
                during_training=True,
                control=Control("the nets before training", where="epoch == 0"),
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
            Plot(f"{side.capitalize()} witnesses", "epoch", _patterns(side), during_training=True)
            for side in ("positive", "negative")
        ]
        + [Plot("Test error", "epoch", ["error"], during_training=True)],
    ),
    "scaling": Topic(
        "Scaling with the number of clauses",
        {**_APPENDIX_D, "clauses": _CLAUSES, "hidden": (16, 32, 64)},
        ["train_error", "positive_4P", "positive_4P_by_chance", "packing_bound", "uncoded", "code_overlap"],
        [
            Check(
                "Fig. 5",
                "Two clauses get over 7 coding rows each",
                f"4P {PER_CLAUSE}",
                "positive_4P",
                nets="hidden == 32 and clauses == 2",
                above=7,
                pooled=True,
            ),
            Check(
                "Fig. 5",
                "4P stays above chance at 64 clauses",
                "4P rows ÷ chance",
                "positive_4P / positive_4P_by_chance",
                nets="hidden == 32 and clauses == 64",
                above=BEYOND_CHANCE,
            ),
            Check(
                "D.1",
                "Codes saturate at the packing bound",
                f"4P {PER_CLAUSE}, at 32 clauses and 32 neurons",
                "positive_4P",
                nets="hidden == 32 and clauses == 32",
                published=2,
                above=1.5,
                below=2.5,
                pooled=True,
            ),
            Check(
                "Fig. 12",
                "There is no error with half as many clauses as neurons",
                "training error, %",
                "100 * train_error",
                nets="2 * clauses <= hidden",
                below=0.5,
                pooled=True,
            ),
            Check(
                "Fig. 12",
                "Error sets in beyond as many clauses as neurons",
                "training error, %",
                "100 * train_error",
                nets="clauses > hidden",
                above=1,
                pooled=True,
                control=Control("nets with half as many clauses", nets="2 * clauses <= hidden"),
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
                nets="clauses <= 8",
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
                control=Control(
                    "positive rows on the variables of two clauses",
                    nets="clauses == 2",
                    value="100 * positive_rows_used",
                ),
            ),
            Check(
                "Fig. 17",
                "With few clauses, negative rows favour 3N1P",
                "rows ÷ chance, up to 4 clauses",
                "negative_1P3N / negative_1P3N_by_chance",
                nets="clauses <= 4",
                above=BEYOND_CHANCE,
                pooled=True,
            ),
            Check(
                "Fig. 18",
                "Nets with errors have clauses without codes",
                "uncoded clauses, in nets above 2% error",
                "uncoded",
                where="train_error > 0.02",
                above=1,
                pooled=True,
                control=Control("nets below 0.5% error", where="train_error < 0.005"),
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
                [
                    "positive_weights",
                    "positive_rows_used",
                    "positive_rows_unused",
                    "negative_rows_used",
                    "negative_rows_unused",
                ],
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
        {**_APPENDIX_D, "clauses": 64, "hidden": (16, 32, 64, 128), "epochs": 50},
        ["train_error", "positive_4P", "positive_4P_by_chance", "negative_1P3N", "negative_1P3N_by_chance"],
        [
            Check(
                "Fig. 6",
                "4P is above chance at every width",
                "rows ÷ chance",
                "positive_4P / positive_4P_by_chance",
                above=BEYOND_CHANCE,
            ),
            Check(
                "Fig. 6",
                "3N1P is above chance in negative rows",
                "rows ÷ chance",
                "negative_1P3N / negative_1P3N_by_chance",
                above=BEYOND_CHANCE,
                pooled=True,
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
        {**_APPENDIX_D, "positives": (0.1, 0.3, 0.5, 0.7, 0.9)},
        ["positive_rows", "positive_4P"],
        [
            Check(
                "App. D",
                "With 90% positive examples, very few rows are negative",
                "% of rows",
                "100 - 100 * positive_rows",
                nets="positives == 0.9",
                below=25,
                pooled=True,
                control=Control("balanced classes", nets="positives == 0.5"),
            )
        ],
        [Plot("Positive rows", "positives", ["positive_rows"])],
    ),
    "negated": Topic(
        "Clauses with a negated variable",
        {**_APPENDIX_D, "family": "negated", "clauses": (2, 4, 8, 16, 32, 64), "hidden": 64},
        ["train_error", "positive_aligned", "positive_aligned_by_chance", "positive_4P", "positive_4P_by_chance"],
        [
            Check(
                "Fig. 21",
                "Aligned 3P1N is the code",
                "rows ÷ chance",
                "positive_aligned / positive_aligned_by_chance",
                above=BEYOND_CHANCE,
            ),
            Check(
                "Fig. 21",
                "4P is no commoner than chance",
                "rows ÷ chance",
                "positive_4P / positive_4P_by_chance",
                below=1.5,
                pooled=True,
                control=Control("the aligned pattern", value="positive_aligned / positive_aligned_by_chance"),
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
            Check(
                "Fig. 10",
                "Two outputs are learnt",
                "both right, %",
                "100 * accuracy",
                nets="outputs == 2",
                published=97.3,
                above=95.3,
            ),
            Check(
                "Fig. 11",
                "Three outputs are learnt",
                "all right, %",
                "100 * accuracy",
                nets="outputs == 3",
                published=95.05,
                above=93.05,
            ),
            Check(
                "App. C",
                "Four outputs fail about a third of the time",
                "all right, %",
                "100 * accuracy",
                nets="outputs == 4",
                published=66.7,
                above=55,
                below=80,
                control=Control("two outputs", nets="outputs == 2"),
            ),
            Check(
                "App. C",
                "Each output has codes",
                "4P rows ÷ chance, first output",
                "positive_4P / positive_4P_by_chance",
                above=BEYOND_CHANCE,
            ),
        ],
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
            Check(
                label,
                statement,
                measure,
                value,
                published=published,
                above=low,
                below=high,
                pooled=True,
                control=_EITHER_ERROR if value.startswith("100 * decoder_false") else UNTRAINED,
            )
            for label, statement, measure, value, published, low, high in (
                ("Table 2", "Many rows code each run", PER_CLAUSE, "code_size", 12.77, 7.3, 18.2),
                ("Table 2", "Codes share a few rows", "rows shared by two codes", "code_overlap", 2.35, 0.7, 5.6),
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
}
