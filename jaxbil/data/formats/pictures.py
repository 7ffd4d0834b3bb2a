"""Image files in a folder per class."""

import re
import struct
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from jaxbil.data.assemble import Examples, Part
from jaxbil.errors import DataError
from jaxbil.resources import require_memory

_SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".pgm",
    ".ppm",
    ".avif",
    ".heic",
)
_LONGEST_SIDE = 64
_SPLITS = (("train", "training"), ("test", "testing", "val", "valid", "validation", "eval"))


def subfolders(folder: Path) -> dict[str, Path]:
    return {path.name: path for path in sorted(folder.iterdir()) if path.is_dir() and not _hidden(path.name)}


def image_files(folder: Path) -> list[Path]:
    paths = (path for path in sorted(folder.rglob("*")) if path.suffix.lower() in _SUFFIXES and not path.is_dir())
    return [path for path in paths if not any(map(_hidden, path.relative_to(folder).parts))]


def read(folder: Path, size: int | None) -> Examples:
    """`folder/class/image`, or that under `train` and `test`."""
    # A split has folders inside it; a class that happens to be called "train" has images.
    inside = {path: re.split(r"[^a-z]+", name.lower()) for name, path in subfolders(folder).items() if subfolders(path)}
    train, test = (
        next((p for name in names for p, words in inside.items() if name in words), None) for names in _SPLITS
    )
    roots = [root for root in (train, test) if root] if train else [folder]
    if (
        len(inner := [set(subfolders(path)) for path in subfolders(roots[0]).values()])
        and inner[0]
        and inner.count(inner[0]) == len(inner)
    ):
        raise DataError(
            f"Every folder in {roots[0]} holds the folders {', '.join(sorted(inner[0])[:5])}. "
            "If those are the classes, give the folder just above them, or call the splits train and test."
        )
    listed = [[(path, name) for name, own in subfolders(root).items() for path in image_files(own)] for root in roots]
    if empty := [root for root, files in zip(roots, listed, strict=True) if not files]:
        raise DataError(
            f"{empty[0]} has no images in a folder per class. Sort them as in {empty[0] / 'cat' / '1.png'}."
        )

    shapes = Counter(_opened(path, whole=False).size for path, _ in listed[0])
    shape, notes = fitted(shapes, size, sum(map(len, listed)))
    stacks = [np.stack([resized(_opened(path), shape) for path, _ in files]) for files in listed]
    if all((stack == stack[..., :1]).all() for stack in stacks):
        stacks = [stack[..., 0] for stack in stacks]
    if loose := sum(
        path.suffix.lower() in _SUFFIXES and not _hidden(path.name) for root in roots for path in root.iterdir()
    ):
        notes.append(f"{loose} images lie outside the class folders, and were left out.")
    if unused := [path.name for path in subfolders(folder).values() if train and path not in roots]:
        notes.append(f"Its folders {', '.join(unused)} were left out.")
    parts = [
        Part(stack, [name for _, name in files], str(root))
        for stack, files, root in zip(stacks, listed, roots, strict=True)
    ]
    return Examples(parts[0], parts[1] if len(parts) > 1 else None, notes=notes)


def fitted(shapes: Counter[tuple[int, int]], size: int | None, count: int) -> tuple[tuple[int, int], list[str]]:
    """The commonest (width, height), scaled to a longest side of `size` or at most 64, and a note if any changes."""
    width, height = shapes.most_common(1)[0][0]
    factor = (size or min(_LONGEST_SIDE, max(width, height))) / max(width, height)
    shape = max(1, round(width * factor)), max(1, round(height * factor))
    require_memory(30 * count * shape[0] * shape[1], f"Holding {count:,} images", "Lower image_size.")
    note = f"Its images were resized to {shape[0]} x {shape[1]} pixels; image_size sets the longer side."
    return shape, [note] if set(shapes) != {shape} else []


def resized(image: Image.Image, shape: tuple[int, int]) -> np.ndarray:
    """RGB, with anything transparent on white. An image of more than 8 bits keeps its finer values."""
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these to 255
        values = np.asarray(image, np.float32) / (257 if image.mode.startswith("I;16") else 1)
        return np.asarray(Image.fromarray(values).resize(shape, Image.Resampling.BILINEAR))[..., None].repeat(3, -1)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB").resize(shape, Image.Resampling.BILINEAR))


def _opened(path: Path, whole: bool = True) -> Image.Image:
    """The image upright; unless `whole`, only a blank of its size."""
    try:
        with Image.open(path) as image:
            if whole:
                return ImageOps.exif_transpose(image)
            sideways = image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
            return Image.new("1", (image.height, image.width) if sideways else image.size)
    except (OSError, ValueError, SyntaxError, struct.error, Image.DecompressionBombError) as error:
        raise DataError(
            f"Cannot read the image {path}: {error}. Save it again as PNG or JPEG, or remove it."
        ) from error


def _hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")
