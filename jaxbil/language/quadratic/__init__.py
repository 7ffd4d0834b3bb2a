"""Ordinary MLPs fitted as quadratic forms, and the study behind `jaxbil quadratic`."""
