"""A page as one self-contained HTML file, with its figures saved beside it."""

import base64
import re
from pathlib import Path

import jinja2

from jaxbil.drawing import signed_png
from jaxbil.files import write_atomically
from jaxbil.report.parts import Page, Picture


def write_report(page: Page, path: Path, figures: Path) -> None:
    def save(picture: Picture) -> bytes:
        png = picture.figure.png()
        write_atomically(figures / (re.sub(r"[^A-Za-z0-9_]+", "-", picture.name)[:100] + ".png"), png)
        return png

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
    write_atomically(path, environment.get_template("page.html").render(page=page))
