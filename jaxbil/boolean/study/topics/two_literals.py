"""The paper's experiments on clauses of two literals."""

from jaxbil.boolean.study.topics.topic import BEYOND_CHANCE, TEN_SEEDS, Check, Control, Plot, Topic

# The paper gives no batch size for Figure 1.
_FIGURE_1 = {
    **TEN_SEEDS,
    "family": "pairs",
    "hidden": 16,
    "examples": 30_000,
    "learning_rate": 0.01,
    "epochs": 2000,
    "batch_size": 2000,
}

TOPICS = {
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
                above=BEYOND_CHANCE,
            ),
            Check(
                "Fig. 2", "Column correlation finds the pairs", "% of variables", "100 * paired", above=95, pooled=True
            ),
        ],
    ),
    "pair_recovery": Topic(
        "Pairs from column correlation",
        {
            **TEN_SEEDS,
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
                where="accuracy > 0.99",
                above=95,
                pooled=True,
            ),
            Check(
                "Fig. 2",
                "With high test error, most pairs are not found",
                "% of variables, in nets below 90%",
                "100 * paired",
                where="accuracy < 0.9",
                below=50,
                pooled=True,
                control=Control("nets above 99%", where="accuracy > 0.99"),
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
                nets=f"embedding == '{name}'",
                above=95,
                pooled=True,
            )
            for name in ("identity", "hadamard", "random")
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
                nets="family == 'pairs'",
                published=-0.61,
                below=-0.2,
                control=Control("nets that learnt an OR", nets="family == 'or'"),
            ),
            Check(
                "Table 1",
                "OR has next to none",
                "mean bias of positive witnesses",
                "mean_bias",
                nets="family == 'or'",
                published=0.0079,
                above=-0.1,
                below=0.1,
                control=Control("nets that learnt ANDs", nets="family == 'pairs'"),
            ),
        ],
    ),
    "cnf": Topic(
        "A CNF, learnt through De Morgan's law",
        {**_FIGURE_1, "family": "cnf_pairs", "examples": 40_000},
        ["positive_rows", "code_size", "uncoded", "exact"],
        [
            Check(
                "Fig. 22", "Most rows are negative witnesses", "%", "100 - 100 * positive_rows", above=55, pooled=True
            ),
            Check(
                "Fig. 22", "They code every negated clause", "clauses without a code", "uncoded", published=0, below=0.5
            ),
        ],
        recovers=True,
    ),
}
