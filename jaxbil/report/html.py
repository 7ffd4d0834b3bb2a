"""A page as one HTML file, with its figures saved beside it. Only a large explorer needs further files."""

import base64
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import jinja2

from jaxbil.report import html_packs
from jaxbil.report.drawing import signed_png
from jaxbil.report.page import Browser, Page, Picture
from jaxbil.storage.files import write_atomically

_MOST_INLINE_BYTES = 20_000_000  # a browser takes about a second to read that much


class Rendered(NamedTuple):
    """`figures` and `packs` are by file name. The packs belong in `packs.FOLDER`."""

    html: str
    figures: dict[str, bytes]
    html_packs: dict[str, bytes]


def write_report(page: Page, path: Path, figures: Path, formats: Collection[str] = ()) -> None:
    rendered = render(page, formats)
    for folder, files in ((figures, rendered.figures), (path.parent / html_packs.FOLDER, rendered.packs)):
        for name, content in files.items():
            write_atomically(folder / name, content)
    write_atomically(path, rendered.html)


def render(page: Page, formats: Collection[str] = ()) -> Rendered:
    """The figures come as PNG, and in these further formats."""
    figure_files = {}
    pack_files: dict[str, bytes] = {}

    def inline_packs(browser: Browser) -> list[str]:
        scripts = {name: html_packs.script(name, arrays) for name, arrays in browser.packs.items()}
        if sum(map(len, scripts.values())) <= _MOST_INLINE_BYTES:
            return list(scripts.values())
        pack_files.update({f"{name}.js": script.encode() for name, script in scripts.items()})
        return []

    def save(picture: Picture) -> bytes:
        stem = re.sub(r"[^A-Za-z0-9_]+", "-", picture.name)[:100]
        for suffix in dict.fromkeys(["png", *formats]):
            figure_files[f"{stem}.{suffix}"] = picture.figure.encoded(suffix)
        return figure_files[f"{stem}.png"]

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxbil.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False, "ensure_ascii": False}
    environment.filters.update(
        save=save,
        inline_packs=inline_packs,
        signed_png=signed_png,
        data_url=lambda png: "data:image/png;base64," + base64.b64encode(png).decode(),
        kind=lambda part: type(part).__name__,
    )
    return Rendered(environment.get_template("page.html").render(page=page), figure_files, pack_files)
