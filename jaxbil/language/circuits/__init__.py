"""Circuits in one MLP: found from its quadratic form, and checked on text.

The ways in       study (`jaxbil circuits`), with config, attributed, preparation, request, memory and estimate;
                  interface (`Circuits`)
What is analysed  site, which joins one of the forms, one kind of outputs, dictionaries and positions; and text
The stages        pipeline lists them, and stages keeps them and shares them between hosts
  eigenpairs      eigenpairs, then prediction; for directions also views, with whitening
  one pass        tally (with moments) and sample; faithfulness checks the whole
  the explorer    profiles, from held_out, own_metric, extremes and input_terms
  the table       statistics, from those and from search, shares and direction_shares; its columns
Afterwards        describe builds the record, with circuit, readings, edits, ablation and prompts; pages/ draws it
"""
