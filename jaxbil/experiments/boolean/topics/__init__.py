"""The Boolean experiments: for each its protocol, its claims and its figures."""

from jaxbil.experiments.boolean.topics import beyond, consecutive, pairs, scaling

TOPICS = {**pairs.TOPICS, **scaling.TOPICS, **consecutive.TOPICS, **beyond.TOPICS}
