"""Published models against a stored sample of what transformers computes for them in float64."""

from pathlib import Path

import numpy as np
import pytest
from families import FAMILIES, values_of
from helpers import REAL_MODELS

from jaxbil import InputError, load_transformer
from jaxbil.language.words import Logit

pytestmark = [pytest.mark.real_models, pytest.mark.both_stacks]


@pytest.mark.parametrize("repo", REAL_MODELS)
def test_tokens_logits_hook_points_and_generation_match_transformers(repo):
    expected = dict(np.load(FAMILIES / "real" / f"{Path(repo).name}.npz"))
    text, prompt, continued = (str(expected.pop(name)) for name in ("text", "prompt", "continued"))
    positions = expected.pop("positions")
    lm = load_transformer(repo)
    tokens = lm.tokenizer(text, return_tensors="np")["input_ids"]
    assert tokens.tolist() == expected.pop("tokens").tolist()

    # Pythia's attention scores are so large that transformers in float32 is itself off by more than 1e-4.
    tolerance = max(1e-4, 3 * expected.pop("rounding"))
    for name, value in values_of(lm, tokens, expected).items():
        error = np.abs(value[0, positions, :: value.shape[-1] // 32] - expected[name])
        assert (error.max(1) / np.abs(expected[name]).max(1)).max() < tolerance, name
    assert lm.generate(prompt, 6, temperature=0) == continued


def test_a_token_is_taken_as_it_is_spelt():
    lm = load_transformer("EleutherAI/pythia-70m")
    assert [Logit.of(lm, word).label(lm) for word in (" not", "not", "\n")] == ["“ not”", "“not”", "“↵”"]
    for word in (" alking", "", " \n \t "):
        with pytest.raises(InputError, match="not one token"):
            Logit.of(lm, word)
