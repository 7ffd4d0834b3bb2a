"""A page as one self-contained HTML file, with its figures saved beside it."""

import base64
import re
from collections.abc import Collection
from pathlib import Path

import jinja2

from jaxbil.drawing import signed_png
from jaxbil.files import write_atomically
from jaxbil.report.parts import Page, Picture


def write_report(page: Page, path: Path, figures: Path, formats: Collection[str] = ()) -> None:
    html, figure_files = render(page, formats)
    for name, content in figure_files.items():
        write_atomically(figures / name, content)
    write_atomically(path, html)


def render(page: Page, formats: Collection[str] = ()) -> tuple[str, dict[str, bytes]]:
    """The HTML, and the figures by file name: as PNG, and in these further formats."""
    figure_files = {}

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
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters.update(
        save=save,
        signed_png=signed_png,
        data_url=lambda png: "data:image/png;base64," + base64.b64encode(png).decode(),
        kind=lambda part: type(part).__name__,
    )
    return environment.get_template("page.html").render(page=page), figure_files
