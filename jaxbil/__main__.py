"""`python -m jaxbil`, the same as `jaxbil`."""

import sys

from jaxbil.cli import main

if __name__ == "__main__":
    sys.exit(main())
