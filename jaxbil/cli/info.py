"""`jaxbil info`."""

import argparse
import dataclasses
import re
from pathlib import Path
from typing import Any

from jaxbil.cli import checkpoints
from jaxbil.cli.running import FIELD_HELP, print_summary
from jaxbil.errors import DataError, InputError

Facts = dict[str, Any]

_LAYER = re.compile(r"\.(h|layers)\.\d+\.")
_EXTRA_OPTIONS = ("text", "label", "task", "drop_columns", "encoding", "text_field")  # beside those of a checkpoint


def add_to(commands: Any) -> None:
    about = "show what a checkpoint, run, data set or text holds"
    parser = commands.add_parser("info", help=about, description=about.capitalize() + ".", allow_abbrev=False)
    parser.add_argument("path", metavar="PATH", help="a file, a folder, a Hub repo, or a data set's or a text's name")
    parser.add_argument("--text", help="show a transformer's loss on these words, or on the start of a file or corpus")
    parser.add_argument("--label", help="a CSV file's column to predict (default: label)")
    parser.add_argument("--task", choices=("classification", "regression"), help="how to read a table's label")
    parser.add_argument("--drop-columns", nargs="+", metavar="NAME", help="a CSV file's columns to leave out")
    parser.add_argument("--encoding", help="a table's or a text's encoding, such as cp1251 (default: UTF-8)")
    parser.add_argument("--text-field", metavar="NAME", help=FIELD_HELP)
    checkpoints.add_options(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from jaxbil.classifiers.datasets.catalog import describe
    from jaxbil.classifiers.datasets.loading import is_dataset, load_dataset
    from jaxbil.storage.folder import RunFolder
    from jaxbil.storage.tensors import Tensors

    def given(kind: str, *allowed: str) -> dict[str, Any]:
        return checkpoints.given_options(
            options, options.path, kind, allowed, among=(*checkpoints.OPTIONS, *_EXTRA_OPTIONS)
        )

    if RunFolder(options.path).holds_run:
        given("run")
        _show_run(options.path)
    elif _is_text(options):
        given("text", "encoding", "text_field")
        _show({"kind": "text", **_text(options)})
    elif is_dataset(options.path):
        reading = given("data set", "label", "task", "drop_columns", "encoding")
        _show({"kind": "data set", **describe(load_dataset(options.path, **reading))})
    elif (kind := checkpoints.kind_of(options.path, options)) == "tensors":
        tensors = Tensors.open(Path(options.path).expanduser(), **given(kind, "state_dict"))
        _show({name: list(shape) for name, shape in tensors.shapes().items()})
    else:
        allowed = ["text", "encoding", "text_field"] if kind == "transformer" and options.text is not None else []
        checkpoints.given_options(options, options.path, kind, allowed, among=_EXTRA_OPTIONS)
        model = checkpoints.load(options.path, kind, options)  # which checks the others
        _show({"kind": kind, **_model(model), **({} if options.text is None else _losses(model, options))})


def _is_text(options: argparse.Namespace) -> bool:
    """A table may also be a classifier's data. It is text if it starts as one, and no option says otherwise."""
    from jaxbil.classifiers.datasets.loading import is_dataset
    from jaxbil.language.text.files import Corpus, documents, is_text

    if options.text_field is not None and options.text is None:
        return True
    if not is_text(options.path):
        return False
    if not is_dataset(options.path):
        return True
    if options.label is not None or options.task or options.drop_columns is not None:
        return False
    try:
        return next(documents(Corpus(options.path, encoding=options.encoding)), None) is not None
    except DataError:
        return False


def _text(options: argparse.Namespace) -> Facts:
    from jaxbil.language.text.entries import Chat, Entry
    from jaxbil.language.text.files import Corpus, documents, survey

    kinds = set()

    def noted(entry: Entry) -> Entry:
        kinds.add("plain text" if isinstance(entry, str) else "chats" if isinstance(entry, Chat) else "token ids")
        return entry

    corpus = Corpus(options.path, field=options.text_field, encoding=options.encoding)
    facts = survey(map(noted, documents(corpus)), corpus.name)
    first = next(documents(corpus))
    start = first if isinstance(first, str) else first.messages[0] if isinstance(first, Chat) else first[:40].tolist()
    return {**facts, "holds": ", ".join(sorted(kinds)), "begins with": f"{start!r:.100}"}


def _show_run(path: str) -> None:
    from jaxbil.storage.folder import RunFolder
    from jaxbil.study.runs import finished_runs

    config = RunFolder(path).read_config()
    runs = finished_runs(path)
    # A user's own config may have any keys, and must not hide ours.
    settings = {f"config.{key}" if key in ("kind", "finished") else key: value for key, value in config.values.items()}
    _show({"kind": "run", **settings, "finished": runs is not None})
    if runs is not None:
        print_summary(runs)


def _show(facts: Facts) -> None:
    width = max(map(len, facts))
    print("\n".join(f"{name:<{width}}  {value}" for name, value in facts.items()))


def _model(model: Any) -> Facts:
    weights = model.weights()
    shapes = {_LAYER.sub(r".\1.N.", name): f"{list(w.shape)} {w.dtype}" for name, w in weights.items()}
    return {**_settings(model), "parameters": f"{sum(w.size for w in weights.values()):,}", **shapes}


def _settings(model: Any) -> Facts:
    from jaxbil.language.model.config import ModelConfig

    if not hasattr(model, "config"):
        return {"residual": model.residual, "gate": model.gate}
    if isinstance(model.config, ModelConfig):
        return model.config.summary()
    return dataclasses.asdict(model.config)


def _losses(model: Any, options: argparse.Namespace) -> Facts:
    """A bilinear transformer's at both scales of its attention."""
    if not hasattr(model.config, "scale_attn"):
        loss, about = _loss(model, options)
        return {"text": about, "loss": f"{loss:.3f}"}
    facts = {}
    for scale_attn in (True, False):
        model.config = model.config.with_settings(scale_attn=scale_attn)
        loss, facts["text"] = _loss(model, options)
        facts[f"loss with scale_attn={scale_attn}"] = f"{loss:.3f}"
    return facts


def _loss(model: Any, options: argparse.Namespace) -> tuple[float, str]:
    """With what it was measured on."""
    from jaxbil.language.passes import opening_loss
    from jaxbil.language.text.files import Corpus, documents, is_a_place
    from jaxbil.language.text.tokens import token_ids

    if is_a_place(options.text):
        corpus = Corpus(options.text, field=options.text_field, encoding=options.encoding)
        loss, count = opening_loss(model, documents(corpus))
        return loss, f"{count:,} tokens from the start of {options.text}"
    tokens = token_ids(options.text, model.tokenizer)[: model.config.n_ctx]
    if len(tokens) < 2:
        raise InputError(f"A loss needs at least two tokens, and --text has {len(tokens)}. Give a longer text.")
    return float(model.loss(tokens)), f"the words {options.text[:40]!r}, which name no file or corpus"
