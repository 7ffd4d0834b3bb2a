"""Write the `mnist_sample` data set that ships in the package, from the full MNIST."""

import gzip

import numpy as np

from jaxbil.classifiers.datasets.catalog import IDX_FILES, SOURCES
from jaxbil.classifiers.datasets.loading import load_dataset


def main() -> None:
    mnist, folder = load_dataset("mnist"), SOURCES["mnist_sample"].installed
    assert folder is not None
    arrays = []
    for (x, y), per_class in ((mnist.train, 1000), (mnist.test, 200)):
        rows = np.sort(np.concatenate([np.flatnonzero(y == digit)[:per_class] for digit in range(10)]))
        arrays += [np.rint(x[rows] * 255).reshape(-1, *mnist.image_shape), y[rows]]
    for name, array in zip(IDX_FILES, arrays, strict=True):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        (folder / name).write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes(), mtime=0))


if __name__ == "__main__":
    main()
