"""Attribute GPT-2's "greater than", and set the result beside the circuit that Hanna, Liu and Variengien published.

    python scripts/greater_than.py greater_than_data.csv

The file is that of github.com/hannamw/EAP-IG. Each row has a prompt such as "The war lasted from the year 1732 to the
year 17" as `clean`, the same from the year 1701 as `corrupted`, and 32 as `label`. The answer is the probability of
the later years less that of the others, which only a function can say.
"""

import argparse
import functools

import jax
import numpy as np
import pandas as pd
from jax import Array

import jaxbil
from jaxbil.language.model.transformer import Transformer

PUBLISHED_HEADS = [(5, 1), (5, 5), (6, 9), (7, 10), (8, 8), (8, 11), (9, 1)]
PUBLISHED_MLPS = [8, 9, 10, 11]


def later_less_earlier(logits: Array, years: np.ndarray, signs: np.ndarray) -> Array:
    return jax.nn.softmax(logits)[years] @ signs


def attribute(lm: Transformer, rows: pd.DataFrame, leading: int) -> jaxbil.Attribution:
    years = np.array(lm.tokenizer.convert_tokens_to_ids([f"{year:02}" for year in range(100)]))
    by_label = {
        label: functools.partial(later_less_earlier, years=years, signs=np.where(np.arange(100) > label, 1.0, -1.0))
        for label in rows["label"].unique()
    }
    return jaxbil.attribute(lm, rows, answer=[by_label[label] for label in rows["label"]], leading=leading)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--page", default="greater-than.html")
    options = parser.parse_args()
    found = attribute(jaxbil.load_transformer("openai-community/gpt2"), pd.read_csv(options.file), leading=20)
    found.write_report(options.page)

    heads = found.units[found.units["kind"] == "head"].head(10)
    heads = heads.assign(
        published=[head in PUBLISHED_HEADS for head in zip(heads["layer"], heads["index"], strict=True)]
    )
    print(
        found,
        found.prompts[["answer_0", "answer_1"]].mean().rename({"answer_0": "corrupted", "answer_1": "clean"}),
        sep="\n\n",
    )
    print(f"\nThe leading heads:\n{heads.to_string()}")
    print(f"\nEach layer's shares, where the published MLPs are {PUBLISHED_MLPS}:\n{found.layers.round(3)}")
    print(f"\nThe check:\n{found.check.round(3)}\n\nThe page is {options.page}.")


if __name__ == "__main__":
    main()
