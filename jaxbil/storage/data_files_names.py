"""What the name of a file, a folder, a column or a class says about it."""

import re
import unicodedata
from collections.abc import Sequence

from jaxbil.errors import DataError

TRAINING = ("train", "training")
HELD_OUT = ("test", "testing", "val", "valid", "validation", "eval")  # in order of preference
_SHORTEST_ALPHABET = 10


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


def check_spellings(names: Sequence[str], origin: str) -> None:
    """Refuse names that differ only in case, in the width of their letters, or by a closing full stop.

    Case does tell apart the letters of an alphabet, and genotypes such as AA and Aa.
    """
    seen: dict[str, str] = {}
    is_alphabet = len(names) >= _SHORTEST_ALPHABET and all(len(name) <= 2 for name in names)
    for name in names:
        plain = unicodedata.normalize("NFKC", name).removesuffix(".")
        is_genotype = len(plain) == 2 and len(set(plain.casefold())) == 1
        other = seen.setdefault(plain if is_alphabet or is_genotype else plain.casefold(), name)
        if other != name:
            raise DataError(
                f"{origin} has both {other!r} and {name!r}, which differ only in case or form. If they mean the "
                "same, spell them alike, and otherwise name them further apart."
            )
