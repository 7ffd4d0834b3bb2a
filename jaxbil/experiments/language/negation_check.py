"""On the generated corpus the truth is known: is there a product of "not" and sentiment, and does it matter?"""

import numpy as np
import pandas as pd

from jaxbil.analysis.circuits import causal, probes
from jaxbil.analysis.circuits.search import products
from jaxbil.analysis.circuits.site import Site
from jaxbil.data import negation
from jaxbil.models.transformer import Transformer

_SENTENCES = 400
_SEARCH_SEED, _TEST_SEED = 2, 3
_CONTROLS = 5
_FOUND = 2


class NegationCheck:
    """`found` are the features with the largest product of the two directions, of those active before the ending."""

    def __init__(self, site: Site) -> None:
        sentences = negation.sentences(_SENTENCES, _SEARCH_SEED)
        x, y = (
            probes.at_last_word(site.lm, sentences["prompt"].tolist(), p, site.layer) for p in ("mlp-in", "mlp-out")
        )
        bad, good, not_bad, not_good = (
            pd.DataFrame(x).groupby([sentences["negated"], sentences["positive"]]).mean().to_numpy()
        )
        self.site, self.rest = site, (good + bad) / 2
        self.directions = np.stack([(not_good + not_bad) / 2 - self.rest, (good - bad + not_good - not_bad) / 4])
        ranked = products(site.form, *self.directions)["feature"]
        self.found = ranked[np.asarray(site.sae_out.encode(y)).max(0)[ranked] > 0].tolist()[:_FOUND]

    def table(self) -> pd.DataFrame:
        """After each edit: the share of fresh `negated` and `plain` sentences whose ending is still right."""
        site, sentences = self.site, negation.sentences(_SENTENCES, _TEST_SEED)

        def scored(edit: str, lm: Transformer) -> dict[str, object]:
            last = probes.at_last_word(lm, sentences["prompt"].tolist(), "resid-post", lm.config.n_layer - 1)
            right = sentences["ending"] == np.take(
                negation.ENDINGS, last @ probes.unembedding(lm, *negation.ENDINGS[::-1]) > 0
            )
            return {
                "edit": edit,
                "negated": right[sentences["negated"]].mean(),
                "plain": right[~sentences["negated"]].mean(),
            }

        def without(directions: np.ndarray) -> Transformer:
            return causal.without_product(site, directions[0], directions[1], [self.rest])

        random = np.random.default_rng(0).standard_normal((_CONTROLS, *self.directions.shape))
        editable = [feature for feature in self.found if causal.can_edit(site, feature)]
        return pd.DataFrame(
            [
                scored("none", site.lm),
                scored("the product of negation and sentiment", without(self.directions)),
                *(scored("the product of two random directions", without(pair)) for pair in random),
                *(scored(f"the top two eigenpairs of feature {f}", causal.edited(site, f, 2, 0.0)) for f in editable),
            ]
        )
