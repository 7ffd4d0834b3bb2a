"""Which heads and neurons, through all layers, make an answer depend on one slot of a prompt, or on two together.

The ways in    study (`jaxbil attribute`); interface (`attribute`), which lists the steps
The question   slots finds them, and templates aligns their tokens; prompt_sets, from lists and files; answers
The model      units, with the parts of an activation; recording, the real pass that all else starts from
The shares     two_slots integrates them, and one_slot estimates them; shares sums either over the prompts
Afterwards     check removes or patches the leaders in the real model; mechanisms and passages describe them
The result     record has its tables, verdict puts it into words, and page and figures draw it
"""
