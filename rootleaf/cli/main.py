"""The commands. Each imports what it needs, so that help and mistakes come quickly."""

import functools
import gc
import io
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from rootleaf import console
from rootleaf.cli.arguments import parse
from rootleaf.cli.exits import exit_status, exit_status_among_hosts
from rootleaf.errors import UserError
from rootleaf.files import check_output, write_csv, write_json, write_rows


def main(words: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names that the terminal cannot spell
    # Importing and tracing make millions of objects that stay, and the collector would go over
    # them again and again: a tenth of a short command's time.
    gc.set_threshold(100_000)
    # Pillow warns of odd metadata, and of large images, for which the decoder has its own limit.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    try:
        arguments = parse(sys.argv[1:] if words is None else words)
    except UserError as error:
        console.error(f"error: {error}")
        return 2
    command = functools.partial(COMMANDS[arguments.command], arguments)
    if getattr(arguments, "coordinator", None):
        return exit_status_among_hosts(command)
    return exit_status(command)


def train(arguments: Namespace) -> None:
    from rootleaf.settings.sweeps import plan_runs

    if arguments.together and not arguments.seeds:
        raise UserError("--together needs --seeds, such as --seeds=0,1,2.")
    parent, planned = plan_runs(  # so typos come before JAX
        arguments.config, arguments.overrides, arguments.workdir, arguments.sweep, arguments.seeds
    )

    from rootleaf.api.training import train_recipes
    from rootleaf.reports.comparison import comparison_table, gather
    from rootleaf.reports.tables import evaluation_table
    from rootleaf.runs.run_folder import RunFolder
    from rootleaf.runtime import hosts

    if arguments.coordinator:
        hosts.connect(arguments.coordinator, *arguments.process)
    if not (arguments.seeds or arguments.sweep):
        (score,) = train_recipes(planned[0], arguments.data, arguments.part)
        if score and hosts.is_leader():
            print(evaluation_table(score))
        return

    if RunFolder(parent).earlier_run():
        RunFolder(parent).refuse(
            ["it has one run, and --seeds and --sweep need a folder for several"]
        )
    for seeds in planned:
        if arguments.together:
            train_recipes(seeds, arguments.data, arguments.part)
            continue
        for folder, recipe in seeds.items():
            console.say(f"Run {folder.relative_to(parent)}")
            train_recipes({folder: recipe}, arguments.data, arguments.part)
    if hosts.is_leader():
        print(comparison_table(gather(folder for seeds in planned for folder in seeds)))


def evaluate(arguments: Namespace) -> None:
    from rootleaf.api.evaluation import evaluate
    from rootleaf.reports.tables import evaluation_table
    from rootleaf.settings.fields import check_reading_fields

    check_reading_fields(arguments.overrides)
    score = evaluate(
        arguments.workdir,
        arguments.data,
        arguments.split,
        arguments.batch_size,
        arguments.memory_limit_gb,
        **arguments.overrides,
    )
    print(evaluation_table(score))


def inspect(arguments: Namespace) -> None:
    from rootleaf.configs.base import PRETRAINED_IMAGE_SIZE
    from rootleaf.reports import inspection
    from rootleaf.settings.checks import check_config
    from rootleaf.settings.data import load_for
    from rootleaf.settings.loading import load_recipe

    output = arguments.output and check_output(arguments.output, ".json", mark=inspection.JSON_MARK)
    sheet = arguments.sheet and check_output(
        arguments.sheet, ".png", ".jpg", ".jpeg", mark=inspection.SHEET_MARK
    )
    if sheet and sheet.resolve().is_relative_to(Path(arguments.data).expanduser().resolve()):
        raise UserError(f"{sheet} is inside the data, so it would become one of its images.")
    levels = {"levels": arguments.levels} if arguments.levels else {}
    config = load_recipe(arguments.config, arguments.overrides | levels).config
    check_config(config)
    config.image_size = config.image_size or PRETRAINED_IMAGE_SIZE
    dataset = load_for(config, arguments.data)
    summary = inspection.summarise(dataset)
    print(inspection.summary_table(summary))
    if output:
        write_json(output, summary)
    if sheet:
        inspection.draw_sheet(dataset, config, sheet)


def predict(arguments: Namespace) -> None:
    from rootleaf.inference import predictions
    from rootleaf.inference.model import load

    output = arguments.output and check_output(arguments.output, ".csv")
    if output:
        predictions.check_not_labels(output)
    images = predictions.find_images(arguments.paths)
    model = load(arguments.workdir, arguments.memory_limit_gb)
    ranker = model.ranker(
        arguments.top_k, arguments.level, arguments.search, arguments.min_probability
    )
    columns = 5 if arguments.min_probability else 4  # only then can the levels differ
    header = predictions.HEADER[:columns]
    heat_maps = arguments.heatmaps and check_output(Path(arguments.heatmaps, "0.png")).parent
    rows = (row[:columns] for row in predictions.ranked(model, images, ranker, heat_maps))
    if output:
        write_csv(output, header, rows)
        console.say(f"Wrote {output}")
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(newline="")  # rows end in CR LF, to which Windows would add a CR
        write_rows(sys.stdout, header, rows)


def export(arguments: Namespace) -> None:
    from rootleaf.inference.export import export

    difference = export(
        arguments.workdir,
        arguments.output,
        arguments.format,
        level=arguments.level,
        group=arguments.group,
    )
    print(f"Wrote {arguments.output}; its probabilities are within {difference:.1e} of the run's.")


def compare(arguments: Namespace) -> None:
    from rootleaf.reports import comparison

    output = arguments.output and check_output(
        arguments.output, ".html", ".htm", mark=comparison.MARK
    )
    families = comparison.gather(arguments.paths)
    print(comparison.comparison_table(families))
    if output:
        comparison.write_comparison(families, output)
        console.say(f"Wrote {output}")


def baselines(arguments: Namespace) -> None:
    from rootleaf.methods.baselines.running import run_baselines
    from rootleaf.reports.tables import baselines_table

    methods = arguments.methods and arguments.methods.replace(",", " ").lower().split()
    scores = run_baselines(arguments.data, arguments.workdir, methods, arguments.image_size)
    print(baselines_table(scores))


def reproduce(arguments: Namespace) -> None:
    from rootleaf.reproduction import Reproduction

    table = Reproduction(arguments.paper, arguments.data, arguments.workdir, arguments.overrides)
    if arguments.estimate:
        print(table.estimate())
    else:
        console.say(table.estimate())
        print(table.run())


def taxonomy(arguments: Namespace) -> None:
    from rootleaf.methods.hierarchy.taxonomy import HEADER, check_unedited, group_rows
    from rootleaf.methods.hierarchy.tree_files import read_names, read_tree
    from rootleaf.reports.tables import groups_table

    output = arguments.output and check_output(arguments.output, ".csv")
    tree = read_tree(arguments.is_a, arguments.classes, arguments.parent == "deepest")
    names = read_names(arguments.names) if arguments.names else {}
    rows = group_rows(tree, arguments.max_group, names)
    if output:
        check_unedited(output, rows)
        write_csv(output, HEADER, rows)
    if arguments.depth:
        print(console.printable("\n".join(tree.lines(arguments.depth, names))), end="\n\n")
    print(groups_table([row[1] for row in rows]))


COMMANDS = {
    "train": train,
    "eval": evaluate,
    "inspect": inspect,
    "predict": predict,
    "export": export,
    "compare": compare,
    "baselines": baselines,
    "reproduce": reproduce,
    "taxonomy": taxonomy,
}
