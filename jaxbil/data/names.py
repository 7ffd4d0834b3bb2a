"""What the name of a file, a folder, a column or a class says about it."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

TRAINING = ("train", "training")
HELD_OUT = ("test", "testing", "val", "valid", "validation", "eval")  # in order of preference


def words(name: str) -> list[str]:
    """The words in a name, in lower case.

    >>> words("PassengerId"), words("mnist_TRAIN2.csv")
    (['passenger', 'id'], ['mnist', 'train', 'csv'])
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+", spaced.lower())


def best_named(names: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """The names that hold the first of the `wanted` words that any holds. "set" or "data" may follow the word.

    >>> best_named(["latest.csv", "val.csv", "testset.csv"], HELD_OUT)
    ['testset.csv']
    """
    for word in wanted:
        forms = {word + ending for ending in ("", "set", "data", "dataset")}
        if found := [name for name in names if forms.intersection(words(name))]:
            return found
    return []


def lookalikes(names: Sequence[str]) -> list[str]:
    """The names that differ from another only in case, in the width of their letters, or by a closing full stop.

    >>> lookalikes(["Red", "blue", "red."])
    ['Red', 'red.']
    """
    folded = [unicodedata.normalize("NFKC", name).casefold().removesuffix(".") for name in names]
    counts = Counter(folded)
    return [name for name, key in zip(names, folded, strict=True) if counts[key] > 1]
