"""`jaxbil train`."""

import argparse
import ast
from pathlib import Path
from typing import Any

import jaxbil
from jaxbil.cli import hosts
from jaxbil.cli.running import print_summary
from jaxbil.errors import ConfigError

_PREFIX = "--config."


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "train",
        allow_abbrev=False,
        help="train a sweep, decompose it and write a report",
        description=(
            "Train a sweep, decompose it and write a report. Repeat the command to resume. Repeat it with more "
            "seeds, regimes or grid values to train only the new models."
        ),
        epilog='Set any config key with --config.KEY=VALUE, as in --config.epochs=20 --config.seeds="(1,2)".',
    )
    parser.add_argument(
        "--config",
        required=True,
        metavar="FILE[:VARIANT]",
        help="your file, or one that ships, such as vision.py:quick",
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="the run folder (default: runs/FILE[-VARIANT])")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the folder's run, once the new one has finished"
    )
    hosts.add_resource_options(parser, "the most to use of each device, such as 2GB (default: half)")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    with hosts.joined(options):
        _train(options)


def _train(options: argparse.Namespace) -> None:
    from jaxbil.study.registry import load_config, split_spec

    config = load_config(options.config)
    overrides = {
        key: text if _is_text(config, key) else _literal(text) for key, text in _overrides(options.rest).items()
    }
    name, variant = split_spec(options.config)
    out = options.out or Path("runs", Path(name).stem + (f"-{variant}" if variant else ""))
    config = config.replace(**overrides)
    config.refuse_idle_keys(overrides)
    runs = jaxbil.run_experiment(config, out, overwrite=options.overwrite, memory_budget=options.memory_budget)
    if runs is not None:
        print_summary(runs, out)


def _overrides(arguments: list[str]) -> dict[str, str]:
    overrides = {}
    words = iter(arguments)
    for word in words:
        if not word.startswith(_PREFIX):
            raise ConfigError(
                f"Unknown argument {word!r}. Config keys are set as --config.KEY=VALUE, with quotes around "
                "a value that has spaces; --help lists the other options."
            )
        key, equals, text = word.removeprefix(_PREFIX).partition("=")
        text = text if equals else next(words, "")
        if not text or text.startswith("--"):
            raise ConfigError(f"{_PREFIX}{key} needs a value, as in {_PREFIX}{key}=VALUE.")
        overrides[key] = text
    return overrides


def _is_text(config: Any, key: str) -> bool:
    field = type(config).model_fields.get(key)
    return isinstance(getattr(config, key, None), str) or (field is not None and field.annotation == str | None)


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text  # the config's own check names the key and the type that it wants
