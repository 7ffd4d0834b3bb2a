"""Image classification sets from tensorflow-datasets."""

import os
from collections import Counter
from typing import Any

import numpy as np
from PIL import Image

from jaxbil.data.assemble import Examples, Part
from jaxbil.data.formats.pictures import fitted, resized
from jaxbil.errors import DataError, suggest


def read(name: str, label: str, size: int | None) -> Examples:
    """`name` is in TFDS's catalogue, or prepared under `$TFDS_DATA_DIR`."""
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise DataError(f"tfds:{name} needs tensorflow-datasets ({error}). Install jaxbil[tfds].") from error
    try:
        builder = tfds.builder(name, data_dir=os.environ.get("TFDS_DATA_DIR"))
        if not builder.is_prepared():
            builder.download_and_prepare(file_format="array_record")  # the format that needs no TensorFlow
        info = builder.info
        images = [key for key, feature in info.features.items() if isinstance(feature, tfds.features.Image)]
        labels = [key for key, feature in info.features.items() if isinstance(feature, tfds.features.ClassLabel)]
        if not images or label not in labels or "train" not in info.splits:
            raise DataError(
                f"tfds:{name} needs a train split, an image and a class called {label!r}. {suggest(label, labels)}"
            )
        splits = [
            _examples(builder, split, images[0], label)
            for split in ("train", "test", "validation")
            if split in info.splits
        ]
    except DataError:
        raise
    except Exception as error:  # TFDS's errors share no base class
        cause = str(error).strip().partition("\n")[0]
        raise DataError(
            f"Cannot load tfds:{name}: {cause}\nCheck the name and TFDS_DATA_DIR. Reading TFRecord "
            "files, and preparing many sets, also needs `pip install tensorflow`."
        ) from error
    splits = [split for split in splits if split and split[0][1] >= 0][:2]  # some test splits hide their labels
    shape, notes = fitted(Counter(image.size for image, _ in splits[0]), size, sum(map(len, splits)))
    stacks = [np.stack([resized(image, shape) for image, _ in split]) for split in splits]
    grey = splits[0][0][0].mode == "L"
    parts = [
        Part(x[..., 0] if grey else x, [y for _, y in split], f"tfds:{name}")
        for x, split in zip(stacks, splits, strict=True)
    ]
    return Examples(parts[0], parts[1] if len(parts) > 1 else None, classes=info.features[label].names, notes=notes)


def _examples(builder: Any, split: str, image: str, label: str) -> list[tuple[Image.Image, int]]:
    if builder.info.file_format.value == "array_record":
        rows = builder.as_data_source(split=split)
    else:
        rows = builder.as_dataset(split=split).as_numpy_iterator()
    return [
        (Image.fromarray(row[image][..., 0] if row[image].shape[-1] == 1 else row[image]), int(row[label]))
        for row in rows
    ]
