"""The command line's grammar."""

import argparse
import contextlib
import re
from collections.abc import Callable, Sequence

from rootleaf.errors import UserError, suggestion

_SOURCE = "an image folder, a table, an .npz file, CIFAR's folder or archive, or tfds:NAME"
_OVERRIDES = "Set any field of the recipe with --config.FIELD=VALUE, such as --config.epochs=5."


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")
    return int(text)


def _number(least: float, most: float, wanted: str) -> Callable[[str], float]:
    def convert(text: str) -> float:
        with contextlib.suppress(ValueError):
            if least <= float(text) <= most:
                return float(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return convert


def _seeds(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() and int(word) < 2**32 for word in words):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of seeds, such as 0,1,2")
    return list(dict.fromkeys(map(int, words)))


def _not_empty(text: str) -> str:
    if not text:  # such as an unset shell variable
        raise argparse.ArgumentTypeError("it is empty")
    return text


def _parser() -> tuple[argparse.ArgumentParser, dict[str, list[str]]]:
    """Return the parser, and each command's flags."""
    parser = argparse.ArgumentParser("rootleaf", description="Train and use image classifiers.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    flags: dict[str, list[str]] = {}

    def command(name: str, about: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=about, description=about, epilog=epilog, allow_abbrev=False
        )

    def flag(of: argparse.ArgumentParser, name: str, about: str, **options: object) -> None:
        flags.setdefault(of.prog.split()[-1], []).append(name)
        spellings = dict.fromkeys([name, name.replace("_", "-")])
        of.add_argument(*spellings, help=about, **{"type": _not_empty, **options})  # type: ignore[arg-type]

    def switch(of: argparse.ArgumentParser, name: str, about: str) -> None:
        flags[of.prog.split()[-1]].append(name)
        of.add_argument(name, help=about, action="store_true")

    train = command("train", "train a recipe, or continue its run", _OVERRIDES)
    flag(train, "--config", "a recipe's name, such as resnet20, or its file", required=True)
    flag(train, "--data", f"{_SOURCE} (default: the recipe's)")
    flag(train, "--workdir", "the run folder (default: runs/RECIPE)")
    flag(train, "--seeds", "such as 0,1,2: train each, in WORKDIR/seed-N", type=_seeds, default=[])
    about = "FIELD=A,B,C: train with each value, in WORKDIR/FIELD=A and so on; it may be repeated"
    flag(train, "--sweep", about, action="append", default=[])
    switch(train, "--together", "train the seeds in one program, for a small network on a GPU")
    about = "train on several hosts: the first one's HOST:PORT, or auto to ask Slurm or a TPU pod"
    flag(train, "--coordinator", about)
    flag(train, "--process", "I/N: this is host I of N, counted from 0")
    flag(train, "--part", "I/N trains that share of a root and its leaves, beside the other parts")

    evaluate = command("eval", "score a run on every image of a split")
    predict = command("predict", "name the classes of images, as CSV")
    export = command("export", "write a run's model as one portable file")
    for user_of_run in (evaluate, predict, export):
        flag(user_of_run, "--workdir", "the run folder", required=True)

    flag(evaluate, "--data", f"{_SOURCE} (default: the run's)")
    flag(evaluate, "--split", "train, validation or test (default: test, or else validation)")
    flag(evaluate, "--batch_size", "it does not change the score", type=_positive)

    flag(predict, "--top_k", "classes for each image (default: 1)", type=_positive, default=1)
    flag(predict, "--output", "a CSV file (default: standard output)")
    about = "routed looks only in the likeliest group (default: exact)"
    flag(predict, "--search", about, choices=("exact", "routed"), default="exact")
    about = "name the group where it reaches this probability and the class does not"
    flag(predict, "--min_probability", about, type=_number(0, 1, "from 0 to 1"), default=0.0)
    for loader in (evaluate, predict):
        about = "for a root and leaves (default: half of what is free)"
        flag(loader, "--memory_limit_gb", about, type=_number(1e-3, 1e6, "a size in GB"))
    for answerer in (predict, export):
        about = "group uses a hierarchy's root alone (default: class)"
        flag(answerer, "--level", about, choices=("class", "group"), default="class")
    flag(predict, "--heatmaps", "draw what speaks for each image's class, into this folder")
    predict.add_argument("paths", nargs="+", metavar="PATH", help="image files and folders")

    flag(export, "--format", "(default: by the name's suffix)", choices=("onnx", "stablehlo"))
    flag(export, "--output", "the file to write", required=True)
    flag(export, "--group", "write only the leaf of this group")

    compare = command("compare", "set runs side by side, with the mean and spread over seeds")
    flag(compare, "--output", "also draw their curves into this HTML file")
    compare.add_argument("paths", nargs="+", metavar="DIR", help="runs, or folders of runs")

    baselines = command("baselines", "score the classical classifiers of Aamir's Table 3")
    flag(baselines, "--data", _SOURCE, required=True)
    flag(baselines, "--methods", "with commas (default: all)")
    flag(baselines, "--image_size", "(default: 32)", type=_positive, default=32)
    flag(baselines, "--workdir", "where scores are kept", default="runs/baselines")

    reproduce = command("reproduce", "run a paper's table, and print ours beside it", _OVERRIDES)
    reproduce.add_argument("paper", type=str.lower, choices=("aamir", "nie", "nguyen", "katole"))
    flag(reproduce, "--data", f"{_SOURCE} (default: the paper's, if it can be downloaded)")
    flag(reproduce, "--workdir", "the folder for its runs (default: runs/PAPER)")
    switch(reproduce, "--estimate", "only say how long it would take")

    taxonomy = command("taxonomy", "pack a tree of classes into groups, for a hierarchy")
    flag(taxonomy, "--is_a", "a file with a parent and a child on each line", required=True)
    flag(taxonomy, "--classes", "a file with a class on each line, or a folder", required=True)
    flag(taxonomy, "--max_group", "classes in a group (default: 256)", type=_positive, default=256)
    flag(taxonomy, "--output", "the class,group CSV file to write")
    flag(taxonomy, "--names", "a file with an ID and its name on each line")
    about = "which of several parents to keep (default: largest_id, as in the paper)"
    flag(taxonomy, "--parent", about, choices=("largest_id", "deepest"))
    about = "draw the tree to this depth (alone: 9, as in the paper)"
    flag(taxonomy, "--depth", about, type=_positive, nargs="?", const=9)

    inspect = command("inspect", "show a source's classes, counts and problems", _OVERRIDES)
    flag(inspect, "--data", _SOURCE, required=True)
    flag(inspect, "--config", "see it as this recipe would (default: finetune)", default="finetune")
    flag(inspect, "--levels", "2 reads group/class folders", type=int, choices=(1, 2))
    flag(inspect, "--output", "also write everything to this JSON file")
    flag(inspect, "--sheet", "draw what the network will see into this PNG or JPEG file")
    return parser, flags


def _take_overrides(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Separate ml_collections' dotted flags, wherever they stand, from the rest."""
    others, overrides, queue = [], {}, list(words)
    while queue:
        word = queue.pop(0)
        if word.startswith("--noconfig."):
            overrides[word.removeprefix("--noconfig.")] = "false"
        elif word.startswith("--config."):
            field, equals, value = word.removeprefix("--config.").partition("=")
            if not equals:
                value = queue.pop(0) if queue and not queue[0].startswith("--") else "true"
            overrides[field] = value
        else:
            others.append(word)
    return others, overrides


def _process(coordinator: str | None, text: str | None) -> tuple[int | None, int | None]:
    if coordinator in (None, "auto") and not text:
        return None, None
    match = re.fullmatch(r"(\d+)/(\d+)", text or "")
    if not (match and int(match[1]) < int(match[2]) and re.fullmatch(r".+:\d+", coordinator or "")):
        raise UserError(
            "Several hosts take --coordinator=HOST:PORT with --process=I/N, where I is from 0 to "
            "N - 1, or else --coordinator=auto alone."
        )
    return int(match[1]), int(match[2])


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser, flags = _parser()
    others, overrides = _take_overrides(words)
    arguments, unknown = parser.parse_known_args(others)
    takes_fields = arguments.command in ("train", "eval", "inspect", "reproduce")
    if hasattr(arguments, "paths"):  # paths on both sides of a flag
        arguments.paths += [word for word in unknown if not word.startswith("-")]
        unknown = [word for word in unknown if word.startswith("-")]
    if overrides and not takes_fields:
        unknown += [f"--config.{field}" for field in overrides]
    if unknown:
        name = unknown[0].partition("=")[0]
        hint = suggestion(name, flags[arguments.command])
        if takes_fields and arguments.command != "eval":
            hint += f" {_OVERRIDES}"
        raise UserError(f"rootleaf {arguments.command} does not take {name}.{hint}")
    arguments.overrides = overrides
    if arguments.command == "train":
        arguments.process = _process(arguments.coordinator, arguments.process)
    return arguments
