"""What a page is made of. All text is plain text: the template escapes it."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxbil.report.drawing import Figure

PAPER_CREDIT = (
    "The claims are those of “A Reproduction Study of Weight-Based Mechanistic Interpretability in Bilinear "
    "MLPs”, which reproduces Pearce et al. (2025)."
)
_VERDICTS = ("reproduced", "mixed", "inconclusive", "not reproduced", "not comparable", "not tested")
_COMMON_NAMES = ("model", "transformer", "checkpoint", "data", "train", "valid", "test")


class Link(NamedTuple):
    """A table's cell that leads to a `Card`."""

    text: str
    anchor: str


class Area(NamedTuple):
    """A rectangle of a picture that leads to a `Card`, in parts of the picture's size from its top left corner."""

    anchor: str
    title: str
    left: float
    top: float
    width: float
    height: float


@dataclasses.dataclass(frozen=True)
class Picture:
    """A figure, which is also saved as figures/<name>.png, and on request as PDF or SVG."""

    name: str
    figure: Figure
    caption: str
    areas: Sequence[Area] = ()


@dataclasses.dataclass(frozen=True)
class Tiles:
    """A titled row of small signed images, each with its caption."""

    title: str
    images: Sequence[tuple[np.ndarray, str]]


@dataclasses.dataclass(frozen=True)
class Text:
    text: str


@dataclasses.dataclass(frozen=True)
class Command:
    """A line for the reader's shell."""

    line: str


@dataclasses.dataclass(frozen=True)
class Table:
    rows: pd.DataFrame


@dataclasses.dataclass(frozen=True)
class Definitions:
    """What the headings of a table or figure mean."""

    meanings: Mapping[str, str]


class Passage(NamedTuple):
    """A marked `word` in its context, after a `label`."""

    label: str
    before: str
    word: str
    after: str


@dataclasses.dataclass(frozen=True)
class End:
    """One end of a direction: the `words` that lie farthest out on average, and the farthest `passages`."""

    title: str
    words: Sequence[str]
    passages: Sequence[Passage]


@dataclasses.dataclass(frozen=True)
class BothEnds:
    """A titled direction, with its ends side by side."""

    title: str
    text: str
    ends: Sequence[End]


@dataclasses.dataclass(frozen=True)
class Chooser:
    """Menus, and the parts to show for each combination of positions in them."""

    menus: Mapping[str, Sequence[str]]
    panels: Mapping[tuple[int, ...], Sequence["Element"]]


@dataclasses.dataclass(frozen=True)
class Card:
    """Parts under a title, with their own address: the page's, then # and the `anchor`."""

    anchor: str
    title: str
    parts: Sequence["Element"]


@dataclasses.dataclass(frozen=True)
class Explorer:
    """The feature explorer. `data` is JSON, and `packs` are named groups of arrays that it loads on demand."""

    data: Mapping[str, Any]
    packs: Mapping[str, Mapping[str, np.ndarray]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class TreeWalker(Explorer):
    """The class trees of deep nets, to be walked from a class down to pictures. A page has at most one."""


Element = Picture | Tiles | Text | Command | Table | Definitions | BothEnds | Chooser | Card | Explorer


@dataclasses.dataclass(frozen=True)
class Section:
    title: str
    text: str
    parts: Sequence[Element]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Page:
    """`opening` says what was found, in a few sentences under the title and any `exhibit`. The `sections` show it.

    Then come the `claims`, which are `Claim.record()`s, and `source` names whose they are. `facts` close the page.
    `csv_files` are tables to write beside it, by file name.
    """

    title: str
    subtitle: str
    exhibit: Sequence[Element] = ()
    opening: Sequence[str] = ()
    warnings: Sequence[str] = ()
    source: str = ""
    claims: Sequence[Mapping[str, Any]] = ()
    sections: Sequence[Section]
    facts: Mapping[str, str]
    csv_files: Mapping[str, pd.DataFrame] = dataclasses.field(default_factory=dict)

    def anchored_sections(self) -> dict[str, Section]:
        """By HTML id. The prefix keeps the ids apart from the feature explorer's, and from its addresses."""
        sections: dict[str, Section] = {}
        for section in self.sections:
            anchor = "-".join(["section", *re.findall(r"\w+", section.title.lower())])
            while anchor in sections:
                anchor += "-again"
            sections[anchor] = section
        return sections

    def pictures(self) -> list[Picture]:
        """Also those in menus and cards."""

        def within(part: Element) -> list[Picture]:
            if isinstance(part, Chooser):
                return [picture for panel in part.panels.values() for inner in panel for picture in within(inner)]
            if isinstance(part, Card):
                return [picture for inner in part.parts for picture in within(inner)]
            return [part] if isinstance(part, Picture) else []

        parts = [*self.exhibit, *(part for section in self.sections for part in section.parts)]
        return [picture for part in parts for picture in within(part)]

    def tally(self) -> str:
        """The claims' verdicts in one line."""
        counts = Counter(claim["verdict"] for claim in self.claims)
        verdicts = ", ".join(f"{counts[verdict]} {verdict}" for verdict in _VERDICTS if counts[verdict])
        return f"{counted(len(self.claims), 'claim')}: {verdicts}."


def short_name(path: str) -> str:
    """For a title: an absolute path's last part, with its parent if that part alone says little.

    >>> [short_name(path) for path in ("/data/stories.jsonl", "/data/stories-lm/model/", "openai-community/gpt2")]
    ['stories.jsonl', 'stories-lm/model', 'openai-community/gpt2']
    """
    place = PurePath(path)
    if not place.is_absolute():
        return path
    is_common = place.name.partition(".")[0] in _COMMON_NAMES and bool(place.parent.name)
    return f"{place.parent.name}/{place.name}" if is_common else place.name


def percent(share: float) -> str:
    """Whole points, except near zero.

    >>> percent(0.4712), percent(-0.004), percent(float("nan"))
    ('47%', '-0.4%', 'n/a')
    """
    return number(share, ".1%" if abs(share) < 0.0095 else ".0%")


def number(value: float, spec: str = ".3f") -> str:
    """A value that rounds to zero has no minus sign.

    >>> number(-1e-9), number(-1e-9, "+.1%"), number(-0.002), number(float("nan"))
    ('0.000', '+0.0%', '-0.002', 'n/a')
    """
    if pd.isna(value):
        return "n/a"
    text = format(value, spec)
    return text if re.search(r"[1-9]|inf", text) else format(abs(value), spec)


def counted(count: int, noun: str) -> str:
    """The count with its noun, which must have a regular plural.

    >>> counted(1, "net"), counted(1200, "net")
    ('1 net', '1,200 nets')
    """
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def spread(values: pd.Series, digits: int = 2) -> str:
    """The mean, with the standard deviation if there are several values."""
    deviation = f" ± {values.std():.{digits}f}" if values.count() > 1 else ""
    return number(values.mean(), f".{digits}f") + deviation


def provenance(results: Mapping[str, Any]) -> dict[str, str]:
    """The facts that every run records."""
    resumed = f", resumed from step {results['resumed_from_step']}" if results["resumed_from_step"] else ""
    training = f", of which {results['train_seconds']:.0f} s training" if results["train_seconds"] else ""
    return {
        "Data fingerprint": results["data"]["fingerprint"],
        "Time": f"{results['wall_seconds']:.0f} s{training}{resumed}",
        **machine_facts(results),
    }


def machine_facts(results: Mapping[str, Any]) -> dict[str, str]:
    """None for a user's own sweep of format 1, which does not record them."""
    if "versions" not in results:
        return {}
    return {
        "Device": f"{results['devices']} x {results['device']}",
        "Versions": ", ".join(f"{name} {number}" for name, number in results["versions"].items()),
    }
