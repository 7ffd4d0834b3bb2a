"""A random model with fw-medium's layer shapes, SAEs and text. Run alone, it makes one pass for language.py."""

import sys
from collections.abc import Iterator

import numpy as np

from jaxbil import Spectrum
from jaxbil.language.circuits.prediction import Eigenpairs
from jaxbil.language.circuits.site import Observation, Site
from jaxbil.language.circuits.tally import Tally
from jaxbil.language.model.families.bilinear import Bilinear
from jaxbil.language.saes.sae import SAE, SAEConfig
from jaxbil.language.training.corpus import train_tokenizer
from jaxbil.language.training.task import build

WIDTH, CONTEXT, K = 1024, 256, 30


def texts(tokens: int) -> Iterator[str]:
    """Each fills a row."""
    rng = np.random.default_rng(0)
    return (rng.integers(97, 123, CONTEXT, np.uint8).tobytes().decode() for _ in range(tokens // CONTEXT))


def random_site(features: int) -> Site:
    """One layer: every layer below it would add to the forward pass alone, and flatter the ratios."""
    rng = np.random.default_rng(0)
    shape = Bilinear(layers=1, heads=16, context=CONTEXT, width=WIDTH, hidden=4096, vocabulary=258)

    def normal(*size: int) -> np.ndarray:
        return rng.standard_normal(size, np.float32) / size[-1] ** 0.5

    def sae(point: str) -> SAE:
        rows = normal(features, WIDTH)
        weights = {
            "encoder": rows,
            "decoder": rows,
            "encoder_bias": np.zeros(features),
            "decoder_bias": np.zeros(WIDTH),
        }
        return SAE(SAEConfig(activation="signed_topk", k=K, point=point, layer=0), weights)

    weights = {f"transformer.h.0.{name}": normal(*size) for name, size in shape.layer_shapes().items()}
    weights.update({name: 32 * normal(258, WIDTH) for name in ("transformer.wte.weight", "lm_head.weight")})
    return Site(build(shape, weights, train_tokenizer(texts(CONTEXT), 258)), 0, sae("mlp-out"), sae("mlp-in"), None)


def rank_2_tally(site: Site, examples: bool = False) -> Tally:
    """With random eigenpairs, on which the cost of a pass does not depend."""
    count, rng = site.form.n_outputs, np.random.default_rng(1)
    spectrum = Spectrum(rng.standard_normal((count, 2)), rng.standard_normal((count, 2, WIDTH), np.float32))
    return Tally(site, Eigenpairs(spectrum, (1, 2), np.arange(count)), examples)


if __name__ == "__main__":
    site = random_site(8192)
    tally = rank_2_tally(site)
    for batch in site.batches(texts(int(sys.argv[1]))):
        tally.add(Observation(site, batch))
