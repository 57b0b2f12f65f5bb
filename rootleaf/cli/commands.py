"""What each command does. Each imports what it needs, so that help and mistakes come quickly."""

import sys
from argparse import Namespace
from pathlib import Path

from rootleaf import console
from rootleaf.errors import UserError
from rootleaf.files import check_output, write_csv, write_json, write_rows


def train(arguments: Namespace) -> None:
    from rootleaf.settings.loading import load_recipe

    name, config = load_recipe(arguments.config, arguments.overrides)  # typos come before JAX
    if arguments.seeds and "seed" in arguments.overrides:
        raise UserError("Give --seeds or --config.seed, and not both.")
    if arguments.together and not arguments.seeds:
        raise UserError("--together needs --seeds, such as --seeds=0,1,2.")

    from rootleaf.api.training import train_config, train_seeds
    from rootleaf.reports.comparison import comparison_table, gather
    from rootleaf.reports.tables import evaluation_table
    from rootleaf.runtime import hosts, memory

    if not config.memory_limit_gb:
        memory.own()
    if arguments.coordinator:
        hosts.connect(arguments.coordinator, *arguments.process)
    run = name, config, arguments.data, arguments.workdir, arguments.part
    if arguments.seeds:
        folders = train_seeds(*run, arguments.seeds, arguments.together)
        if hosts.is_leader():
            print(comparison_table(gather(folders)))
    elif (evaluation := train_config(*run)) and hosts.is_leader():
        print(evaluation_table(evaluation))


def evaluate(arguments: Namespace) -> None:
    from rootleaf.api.evaluation import evaluate
    from rootleaf.reports.tables import evaluation_table

    what = arguments.workdir, arguments.data, arguments.split
    print(evaluation_table(evaluate(*what, arguments.batch_size, arguments.memory_limit_gb)))


def inspect(arguments: Namespace) -> None:
    from rootleaf.configs.base import PRETRAINED_IMAGE_SIZE
    from rootleaf.input_pipeline.dataset import load_dataset
    from rootleaf.reports import inspection
    from rootleaf.settings.checks import check_config
    from rootleaf.settings.loading import load_recipe

    output = arguments.output and check_output(arguments.output, ".json")
    sheet = arguments.sheet and check_output(arguments.sheet, ".png", ".jpg", ".jpeg")
    levels = {"levels": arguments.levels} if arguments.levels else {}
    _, config = load_recipe(arguments.config, arguments.overrides | levels)
    check_config(config)
    config.image_size = config.image_size or PRETRAINED_IMAGE_SIZE
    dataset = load_dataset(arguments.data, config)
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

    output = arguments.output and check_output(arguments.output, ".html", ".htm")
    families = comparison.gather(arguments.paths)
    print(comparison.comparison_table(families))
    if output:
        comparison.write_comparison(families, output)
        console.say(f"Wrote {output}")


def baselines(arguments: Namespace) -> None:
    from rootleaf.methods.baselines.running import baselines_table, run_baselines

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
