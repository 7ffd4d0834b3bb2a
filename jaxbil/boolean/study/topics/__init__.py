"""The Boolean experiments: for each its protocol, its claims and its figures."""

from jaxbil.boolean.study.topics import pairs, pairs_beyond, pairs_consecutive, scaling

TOPICS = {**pairs.TOPICS, **scaling.TOPICS, **pairs_consecutive.TOPICS, **pairs_beyond.TOPICS}
