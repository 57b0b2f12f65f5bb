"""What each command does. Each imports what it needs, so that help and mistakes come quickly."""

import sys
from argparse import Namespace

from rootleaf import console
from rootleaf.files import check_output, write_csv, write_json, write_rows


def train(arguments: Namespace) -> None:
    from rootleaf.configs._loading import load_recipe

    name, config = load_recipe(arguments.config, arguments.overrides)  # typos come before JAX

    from rootleaf import api
    from rootleaf.reports.tables import evaluation_table

    evaluation = api.train_config(name, config, arguments.data, arguments.workdir)
    if evaluation:
        print(evaluation_table(evaluation))


def evaluate(arguments: Namespace) -> None:
    from rootleaf import api
    from rootleaf.reports.tables import evaluation_table

    result = api.evaluate(arguments.workdir, arguments.data, arguments.split, arguments.batch_size)
    print(evaluation_table(result))


def inspect(arguments: Namespace) -> None:
    from rootleaf.configs._checks import check_config
    from rootleaf.configs._loading import load_recipe
    from rootleaf.configs.base import PRETRAINED_IMAGE_SIZE
    from rootleaf.input_pipeline.dataset import load_dataset
    from rootleaf.reports import inspection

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
    rows = predictions.ranked(load(arguments.workdir), images, arguments.top_k)
    if output:
        write_csv(output, predictions.HEADER, rows)
        console.say(f"Wrote {output}")
    else:
        write_rows(sys.stdout, predictions.HEADER, rows)


def export(arguments: Namespace) -> None:
    from rootleaf.inference.export import export

    difference = export(arguments.workdir, arguments.output, arguments.format)
    print(f"Wrote {arguments.output}; its probabilities are within {difference:.1e} of the run's.")


COMMANDS = {
    "train": train,
    "eval": evaluate,
    "inspect": inspect,
    "predict": predict,
    "export": export,
}
