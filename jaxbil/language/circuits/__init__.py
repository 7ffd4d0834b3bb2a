"""Circuits in one MLP: found from its quadratic form, and checked on text.

The ways in       study (`jaxbil circuits`), with config, preparation, request and memory; interface (`Circuits`)
What is analysed  site, which joins one of the forms, one kind of outputs, and dictionaries; and text
The stages        pipeline lists them, and stages keeps them and shares them between hosts
  eigenpairs      eigenpairs, then prediction
  one pass        tally (with moments) and sample; faithfulness checks the whole
  the explorer    profiles, from held_out, own_metric, extremes and input_terms
  the table       statistics, from those and from search; its columns
Afterwards        describe builds the record, with circuit, edits, ablation and prompts; pages/ draws it
"""
