"""What a page is made of. All text is plain text: the template escapes it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxbil.drawing import Figure


@dataclasses.dataclass(frozen=True)
class Picture:
    """A figure, which is also saved as figures/<name>.png."""

    name: str
    figure: Figure
    caption: str


@dataclasses.dataclass(frozen=True)
class Tiles:
    """A titled row of small signed images, each with its caption."""

    title: str
    images: Sequence[tuple[np.ndarray, str]]


@dataclasses.dataclass(frozen=True)
class Table:
    rows: pd.DataFrame


@dataclasses.dataclass(frozen=True)
class Chooser:
    """Menus, and the parts to show for each combination of positions in them."""

    menus: Mapping[str, Sequence[str]]
    panels: Mapping[tuple[int, ...], Sequence["Part"]]


Part = Picture | Tiles | Table | Chooser


@dataclasses.dataclass(frozen=True)
class Section:
    title: str
    text: str
    parts: Sequence[Part]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Page:
    """`claims` are `Claim.record()`s, and `source` names whose they are. `facts` close the page."""

    title: str
    subtitle: str
    warnings: Sequence[str] = ()
    source: str = ""
    claims: Sequence[Mapping[str, Any]] = ()
    sections: Sequence[Section]
    facts: Mapping[str, str]


def provenance(results: Mapping[str, Any]) -> dict[str, str]:
    """The facts that every run records."""
    resumed = f", resumed from step {results['resumed_from_step']}" if results["resumed_from_step"] else ""
    return {
        "Data fingerprint": results["data"]["fingerprint"],
        "Device": f"{results['devices']} x {results['device']}",
        "Time": f"{results['wall_seconds']:.0f} s, of which {results['train_seconds']:.0f} s training{resumed}",
        "Versions": ", ".join(f"{name} {number}" for name, number in results["versions"].items()),
    }
