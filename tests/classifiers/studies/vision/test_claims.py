import pandas as pd

from jaxbil import VisionConfig
from jaxbil.classifiers.studies.config import members
from jaxbil.classifiers.studies.vision import claims


def verdicts(config=None, dataset="mnist", diverged=False, **measures):
    """Judge the published figures themselves, with an input-basis rank that weight decay barely lowers."""
    config = config or VisionConfig()
    table = pd.DataFrame(members(config, config.regimes))
    table["accuracy"] = table["accuracy_top20"] = table.regime.map(claims.ACCURACY) / 100
    table["effective_rank_embed"] = table.regime.map(claims.RANK)
    table = table.assign(effective_rank_input=10.0, roughness=0.5, accuracy_top2=0.8)
    table = table.assign(seed_similarity=0.9, seed_similarity_control=0.0, stroke_share_control=0.1)
    table["stroke_share"] = table.regime.map({"full": 0.7}).fillna(0.1)
    table = table.assign(**measures)
    table["diverged"] = (table.index == 0) & diverged
    records = [claim.record() for claim in claims.judge(table, config, dataset, majority=0.11)]
    assert all(record["control"] for record in records if record["values"])
    return [record["verdict"] for record in records]


def test_verdicts_follow_the_numbers_and_the_protocol():
    assert verdicts()[:2] == verdicts(dataset="fashion_mnist")[:2] == ["reproduced", "not reproduced"]
    assert verdicts()[-4:] == ["reproduced"] * 4
    assert verdicts(dataset="fashion_mnist")[-4:] == ["not comparable"] * 4
    for change in ({"epochs": 99}, {"seeds": (1, 2)}, {"regimes.wd.weight_decay": 0.9}):
        assert verdicts(VisionConfig().replace(**change))[0] == "not comparable"
    assert verdicts(dataset=None)[0] == verdicts(diverged=True)[0] == "not comparable"
    assert verdicts(VisionConfig(regimes=["full"]))[0] == "not tested"


def test_eigenvectors_look_like_digits_only_if_the_unregularised_ones_do_not():
    assert verdicts()[2] == "reproduced"
    assert verdicts(stroke_share=0.7)[2] == "inconclusive"
    assert verdicts(stroke_share=0.3)[2] == "not reproduced"
    assert verdicts(stroke_share=0.9, stroke_share_control=0.85)[2] == "not reproduced"  # a blob
