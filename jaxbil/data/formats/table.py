"""CSV files with a label column, as people and spreadsheets save them."""

import codecs
import contextlib
import csv
import dataclasses
import gzip
import io
import itertools
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxbil.data.assemble import Examples, Part, flat_images
from jaxbil.errors import DataError, suggest

SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")

_HEADER_WITHIN = 50
_PIXEL = re.compile(r"(pixels?|pix|px)[ _.-]?\d+([x_]\d+)?|\d+x\d+", re.IGNORECASE)
_NUMBERED = re.compile(r"p?_?\d+", re.IGNORECASE)
_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*")
_ROW_NUMBERS = re.compile(r"|id|index|unnamed: \d+", re.IGNORECASE)
_MISSING = ("", "na", "n/a", "nan", "null", "#n/a", "?")


def read(train: Path, test: Path | None, label: str) -> Examples:
    sheets = [_Sheet(path, label) for path in (train, test) if path is not None]
    names = sheets[0].names
    if sheets[-1].names != names:
        raise DataError(f"{train} and {test} have different columns. Give both the same, in the same order.")
    parts, side = [sheet.part() for sheet in sheets], math.isqrt(len(names))
    pixels = side > 3 and side**2 == len(names) and all(map(_PIXEL.fullmatch, names))
    if pixels:
        parts = [part._replace(x=part.x.reshape(-1, side, side)) for part in parts]
    pixels = pixels or (all(map(_NUMBERED.fullmatch, names)) and flat_images(parts[0].x))
    notes = [f"Its column {name!r} was taken for row numbers, and left out." for name in sheets[0].skipped if name]
    return Examples(parts[0], parts[1] if test else None, None if pixels else names, notes=notes)


@dataclasses.dataclass
class _Sheet:
    path: Path
    label: str

    def __post_init__(self) -> None:
        self.text = _decoded(self.path)
        self.delimiter, self.header_line, self.header = self._find_header()
        self.label_column = self._label_column(self.header)
        others = [(place, name) for place, name in enumerate(self.header) if place != self.label_column]
        self.skipped = [name for _, name in others if _ROW_NUMBERS.fullmatch(name)]
        self.columns = [place for place, name in others if name not in self.skipped]
        self.names = [self.header[place] for place in self.columns]
        if len(set(folded := [name.casefold() for name in [*self.names, self.label]])) < len(folded):
            twice = next(name for name in folded if folded.count(name) > 1)
            raise DataError(f"{self.path} has two columns named {twice!r}. Rename one.")
        if not self.names:
            raise DataError(f"{self.path} has no columns beside {self.label!r}. Add the inputs.")
        self.marks: dict[str, str] = {}  # where a decimal point or comma was first seen
        self.surely_decimal = False

    def part(self) -> Part:
        rows, labels = [], []
        # Past the first column, which may number the rows, a value needs a name above it.
        unnamed = [place for place, name in enumerate(self.header) if place and not name]
        for line, cells in self._rows(self.delimiter):
            if line <= self.header_line or not any(map(str.strip, cells)):
                continue
            cells += [""] * (len(self.header) - len(cells))
            if any(map(str.strip, [*cells[len(self.header) :], *(cells[place] for place in unnamed)])):
                raise DataError(
                    f"{self.path}, line {line}, has more values than the header has names. Name every column, and "
                    "with decimal commas separate the columns by semicolons."
                )
            labels.append(cells[self.label_column].strip())
            if labels[-1].lower() in _MISSING and labels[-1] != "NA":  # NA may be a class, such as a region
                raise DataError(
                    f"{self.path}, line {line}, has a missing value in column {self.label!r}. Fill or drop it."
                )
            rows.append(self._numbers(line, [cells[place] for place in self.columns]))
        if not rows:
            raise DataError(f"{self.path} has a header but no examples.")
        unusual = "." if self.delimiter == ";" else ","  # as a decimal mark, beside this delimiter
        if unusual in self.marks and not self.surely_decimal:
            raise DataError(
                f"In {self.path}, {self.marks[unusual]} may mark thousands or decimals. Save it with no thousands "
                f"marks, and with {'a comma' if unusual == '.' else 'a point'} before any decimals."
            )
        return Part(np.stack(rows), np.array(labels), str(self.path))

    def _numbers(self, line: int, cells: list[str]) -> np.ndarray:
        joined = "".join(cells)
        for mark in ".,":
            if mark in joined and not self.surely_decimal:
                self.surely_decimal = any(mark in cell and not _THOUSANDS.fullmatch(cell) for cell in cells)
            if mark in joined and mark not in self.marks:
                name, cell = next(pair for pair in zip(self.names, cells, strict=True) if mark in pair[1])
                self.marks[mark] = f"line {line}, column {name!r}: {cell.strip()!r}"
        try:
            values = np.array([cell.replace(",", ".") for cell in cells] if "," in joined else cells, np.float64)
            readable = "_" not in joined and np.isfinite(values).all()
        except ValueError:
            readable = False
        if not readable:
            values = np.array([self._number(line, *pair) for pair in zip(self.names, cells, strict=True)])
        if len(self.marks) > 1:
            raise DataError(
                f"{self.path} has numbers with a point ({self.marks['.']}) and with a comma ({self.marks[',']}). "
                "Use one decimal mark, and none between thousands."
            )
        # Whole pixels are exact in float32, at half the memory.
        return (
            values if self.marks or np.abs(values).max() > 2**24 or "e" in joined.lower() else values.astype(np.float32)
        )

    def _number(self, line: int, name: str, cell: str) -> float:
        text, place = cell.strip().lower().replace("\N{MINUS SIGN}", "-"), f"{self.path}, line {line},"
        if text in _MISSING:
            raise DataError(f"{place} has a missing value in column {name!r}. Fill it in, or drop the row.")
        if text in ("true", "false"):
            return float(text == "true")
        if not re.fullmatch(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]+)?", text) or math.isinf(
            value := float(text.replace(",", "."))
        ):
            raise DataError(
                f"{place} has {cell.strip()!r} in column {name!r}, which is no plain number. Remove units and "
                "thousands marks, and turn a category into columns of 0 and 1."
            )
        return value

    def _rows(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(self.text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            yield from ((reader.line_num, cells) for cells in reader)
        except csv.Error as error:
            raise DataError(
                f"{self.path}, line {reader.line_num}, is not CSV ({error}). Is a quote left open?"
            ) from error

    def _label_column(self, header: list[str]) -> int:
        return next((place for place, name in enumerate(header) if name.casefold() == self.label.casefold()), -1)

    def _find_header(self) -> tuple[str, int, list[str]]:
        """Of the early rows that name the label, the one with the most names: titles may come before it."""
        rows = []
        for delimiter in ",;\t|":
            with contextlib.suppress(DataError):  # a wrong delimiter can make one endless field
                for line, cells in itertools.islice(self._rows(delimiter), _HEADER_WITHIN):
                    rows.append((delimiter, line, [cell.strip() for cell in cells]))
        rows.sort(key=lambda row: (-sum(map(bool, row[2])), row[1]))
        if found := next((row for row in rows if self._label_column(row[2]) >= 0), None):
            return found
        names = next((row[2] for row in rows if all(re.search(r"[^\W\d]", cell) for cell in row[2] if cell)), [])
        advice = suggest(self.label, names[:30]) if len(names) > 1 else "Its first row must name the columns."
        raise DataError(
            f"{self.path} has no column named {self.label!r}. Set `label` to the column of classes. {advice}"
        )


def _decoded(path: Path) -> str:
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"Cannot read {path}: {error}. Replace it with a good copy.") from error
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise DataError(f"{path} is a workbook or an archive, whatever its name. Save the sheet as CSV.")
    marked = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if marked else ["utf-8-sig", "cp1252"]:
        with contextlib.suppress(UnicodeError):
            if "\0" not in (text := content.decode(encoding)):
                return text
    raise DataError(f"{path} is not text in a known encoding. Save it as UTF-8.")
