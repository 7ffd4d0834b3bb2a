"""The figures that several pages share, and that `jaxbil.plots` offers."""
