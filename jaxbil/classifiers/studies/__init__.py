"""The studies of classifiers. A small one is one file.

`config`, `images` and `images_page` have the steps that they share. One that measures each model as the vision study
does takes `measure_sweep` from there.
"""
