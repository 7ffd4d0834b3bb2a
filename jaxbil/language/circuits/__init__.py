"""Circuits in one MLP: found from its quadratic form, and checked on text.

Start at `study.py`, which is `jaxbil circuits`, or at `interface.py`, which is `Circuits`. Both build a `Site`, with
one of the kinds of form in `forms.py` and one of the kinds of outputs in `outputs.py`. They give it to `pipeline.py`,
which lists the stages. `statistics.py` makes features.csv of those, `describe.py` adds what the user asked for, and
`pages/` draws the stored `record.py`. Each other file holds one computation.
"""
