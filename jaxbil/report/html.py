"""A page as one HTML file, with its figures saved beside it.

An explorer's arrays are compressed into *packs*: scripts that lie within the page, or beside it if they are large.
"""

import base64
import json
import re
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from jaxbil.report.drawing import Figure, png_of, signed_png
from jaxbil.report.page import Element, Explorer, Page, Picture, number
from jaxbil.storage.files import write_together

_PACKS_FOLDER = "explorer"  # beside the page
_MOST_INLINE_BYTES = 20_000_000  # a browser takes about a second to read that much
_ALIGNMENT = 4  # a typed array starts at a multiple of its element's size
_INTEGERS = (np.int8, np.int16, np.int32)


class Rendered(NamedTuple):
    """`figures` and `packs` are by file name. The packs belong in `_PACKS_FOLDER`."""

    html: str
    figures: dict[str, bytes]
    packs: dict[str, bytes]


def render(page: Page, formats: Collection[str] = ()) -> Rendered:
    """The figures come as PNG, and in these further formats."""
    pictures = page.pictures()
    pngs = _pngs([picture.figure for picture in pictures])
    figure_files = {
        f"{_stem(picture)}.{suffix}": pngs[picture.figure] if suffix == "png" else picture.figure.encoded(suffix)
        for picture in pictures
        for suffix in {"png", *formats}
    }
    pack_files: dict[str, bytes] = {}

    def inline_packs(explorer: Explorer) -> list[str]:
        scripts = {name: _pack_script(name, arrays) for name, arrays in explorer.packs.items()}
        if sum(map(len, scripts.values())) <= _MOST_INLINE_BYTES:
            return list(scripts.values())
        pack_files.update({f"{name}.js": script.encode() for name, script in scripts.items()})
        return []

    def save(picture: Picture) -> bytes:
        return pngs[picture.figure]

    html = _template("page.html", save=save, inline_packs=inline_packs).render(page=page)
    return Rendered(html, figure_files, pack_files)


def _pngs(figures: Sequence[Figure]) -> dict[Figure, bytes]:
    """A second thread compresses each figure while this one draws the next."""
    with ThreadPoolExecutor(1) as pool:
        jobs = {figure: pool.submit(png_of, figure.pixels(), figure.dpi) for figure in figures}
    return {figure: job.result() for figure, job in jobs.items()}


def _stem(picture: Picture) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "-", picture.name)[:100]


def fragment(parts: Sequence[Element]) -> str:
    """Text, tables and pictures for a notebook, which styles them itself."""
    return _template("fragment.html", save=lambda picture: picture.figure.png()).render(parts=parts)


def _template(name: str, **filters: Callable[..., Any]) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxbil.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False, "ensure_ascii": False}
    environment.filters.update(
        number=number,
        signed_png=signed_png,
        data_url=lambda png: "data:image/png;base64," + base64.b64encode(png).decode(),
        kind=lambda part: type(part).__name__,
        **filters,
    )
    return environment.get_template(name)


def write_report(page: Page, path: Path, figures: Path, formats: Collection[str] = ()) -> None:
    """For a page that belongs to no run."""
    rendered = render(page, formats)
    files = {figures / name: content for name, content in rendered.figures.items()}
    files.update({path.parent / _PACKS_FOLDER / name: content for name, content in rendered.packs.items()})
    write_together({**files, path: rendered.html})


def _pack_script(name: str, arrays: Mapping[str, np.ndarray]) -> str:
    """templates/explorer/packs.js reads it."""
    layout = {}
    content = bytearray()
    for key, array in arrays.items():
        array = _narrowed(np.asarray(array))
        layout[key] = {"type": array.dtype.name, "shape": array.shape, "offset": len(content)}
        content += array.tobytes()
        content += bytes(-len(content) % _ALIGNMENT)
    pack = {"layout": layout, "content": base64.b64encode(zlib.compress(content, 3)).decode()}
    return f"(window.packs ??= {{}})[{json.dumps(name)}] = {json.dumps(pack)};\n"


def _narrowed(array: np.ndarray) -> np.ndarray:
    """Little-endian float32, or the smallest integers that hold the values."""
    if array.dtype.kind == "f":
        return array.astype("<f4")
    largest = np.abs(array.astype(np.int64)).max(initial=0)
    kind = next((kind for kind in _INTEGERS if largest <= np.iinfo(kind).max), np.float32)
    return array.astype(np.dtype(kind).newbyteorder("<"))
