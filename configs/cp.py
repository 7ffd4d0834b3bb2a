"""CP models: the published 100 steps, the dense model's steps, pruning, and the best. See docs/vision.md."""

from jaxbil import ConfigError, CPConfig


def get_config(variant: str | None = None) -> CPConfig:
    match variant:
        case None:
            return CPConfig()
        case "steps":
            return CPConfig(full_batch=False)
        case "prune":
            return CPConfig(full_batch=False, variants=("lambda", "gated"), ranks=(64,), penalty=(1e-3, 1e-2), dense=())
        case "best":
            return CPConfig(
                full_batch=False,
                variants=("fixed",),
                ranks=(64,),
                seeds=(42,),
                noise=(0.2, 0.3, 0.4),
                weight_decay=(0.01, 0.1),
                batch_size=512,
                learning_rate=4e-3,
                dense=(),
                validation=0.08,
            )
        case "quick":
            return CPConfig(
                dataset="mnist_sample",
                seeds=(42, 43),
                epochs=10,
                batch_size=250,
                learning_rate=4e-3,
                width=32,
                ranks=(8, 16),
                penalty=(0.01,),
                full_batch=False,
                dense=(1.0,),
            )
    raise ConfigError(f"cp.py has no variant {variant!r}. Choose from: quick, steps, prune, best.")
