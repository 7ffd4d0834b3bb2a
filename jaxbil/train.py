"""`python -m jaxbil.train`, the same as `jaxbil train`."""

import sys

from jaxbil.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
