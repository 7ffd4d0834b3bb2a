"""The experiment on runs of four ones."""

from jaxbil.boolean.study.topics.topic import PER_CLAUSE, UNTRAINED, Check, Control, Topic

# A decoder that always answers alike has no errors of one kind.
_EITHER_ERROR = Control(
    "untrained nets, both errors together",
    value="100 * (decoder_false_positives + decoder_false_negatives)",
    untrained=True,
)

TOPICS = {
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
            "wide_biases": True,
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
