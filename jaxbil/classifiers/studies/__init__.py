"""The studies of classifiers. A small one is one file. `config`, `images` and `images_page` have what they share."""
