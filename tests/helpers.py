import json
import pickle

import jax
import numpy as np
from PIL import Image

from rootleaf.cli.main import main
from rootleaf.input_pipeline.batching import Feed
from rootleaf.runs.run_folder import RunFolder
from rootleaf.runtime import devices
from rootleaf.settings.data import load_for
from rootleaf.settings.loading import load_recipe
from rootleaf.settings.networks import main_network
from rootleaf.settings.resolving import resolve
from rootleaf.training.experiment import make_experiment, make_learner

COLOURS = {"=1+1": (200, 40, 40), "berry": (40, 60, 180), "lime": (90, 200, 60)}
CLASSES = sorted(COLOURS)
FAST = {"epochs": 4, "batch_size": 8}  # on the `photos` fixture: six steps an epoch
SGD = {"name": "sgd", "learning_rate": 0.05}
FAST_FLAGS = [f"--config.{name}={value}" for name, value in FAST.items()]


def picture(seed, colour=(120, 120, 120), shape=(12, 16)):
    noise = np.random.default_rng(seed).integers(-40, 40, (*shape, 3))
    return (noise + colour).clip(0, 255).astype(np.uint8)


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def write_photos(root, counts, colours=COLOURS):
    """Write `root/split/class/N.png`, with `counts[split]` in each class."""
    for s, (split, count) in enumerate(counts.items()):
        for c, (name, colour) in enumerate(colours.items()):
            for i in range(count):
                save(root / split / name / f"{i}.png", picture([s, c, i], colour))
    return root


def write_cifar(folder, classes=10, python=False, per_file=4):
    """Write a small CIFAR as its publisher lays it out. Return the training images and labels."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    names = [f"class{i:03}" for i in range(classes)]
    ten = classes == 10
    files = [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"] if ten else ["train", "test"]
    count = per_file if ten else classes
    images = rng.integers(256, size=(len(files), count, 32, 32, 3), dtype=np.uint8)
    labels = np.arange(len(files) * count).reshape(len(files), count) % classes
    for name, batch, numbers in zip(files, images, labels, strict=True):
        planes = batch.transpose(0, 3, 1, 2).reshape(count, -1)
        if python:
            content = {b"data": planes, b"labels" if ten else b"fine_labels": numbers.tolist()}
            content |= {} if ten else {b"coarse_labels": (numbers // 5).tolist()}
            (folder / name).write_bytes(pickle.dumps(content, protocol=2))
        else:
            head = [numbers] if ten else [numbers // 5, numbers]
            np.column_stack([*head, planes]).astype(np.uint8).tofile(folder / f"{name}.bin")
    groups = [f"group{i:02}" for i in range(classes // 5)]
    if python:
        meta = (
            {"label_names": names}
            if ten
            else {"fine_label_names": names, "coarse_label_names": groups}
        )
        (folder / ("batches.meta" if ten else "meta")).write_bytes(pickle.dumps(meta, protocol=2))
    else:
        meta_name = "batches.meta.txt" if ten else "fine_label_names.txt"
        (folder / meta_name).write_text("\n".join(names) + "\n\n")
        if not ten:
            (folder / "coarse_label_names.txt").write_text("\n".join(groups) + "\n")
    return images[:-1].reshape(-1, 32, 32, 3), labels[:-1].ravel()


def recipe(name="tiny", **overrides):
    return load_recipe(name, overrides).config


def dataset_of(source, **overrides):
    return load_for(recipe(**overrides), source)


def experiment_of(source, name="tiny", **overrides):
    config = resolve(recipe(name, **overrides), str(source))
    dataset = load_for(config, source)
    learner = make_learner(config, main_network(config, len(dataset.classes), None), dataset)
    return make_experiment(config, RunFolder("unused"), learner, dataset)


def first_state(experiment):
    variables = experiment.initial_variables(experiment)
    return jax.device_get(jax.jit(experiment.learner.create_state)(variables))


def first_block(experiment):
    return next(Feed(experiment.dataset, experiment.learner.layout, 0, resident=True).blocks(0, 1))[
        0
    ]


def take_steps(experiment, stop, state=None, block=None):
    """Return the state and the metrics after training up to `stop`, within the first block."""
    state = devices.replicate(jax.tree.map(np.array, state or first_state(experiment)))
    settings = experiment.hyperparameters, np.int32(stop)
    (result,) = experiment.learner.train_steps(
        [state], [settings], [block or first_block(experiment)]
    )
    return jax.device_get(result)


def contents(dataset):
    return sorted((sample.path, sample.label, sample.split) for sample in dataset.samples)


def metrics(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def without_speed(points):
    return [{k: v for k, v in point.items() if k != "images_per_second"} for point in points]


def weights(workdir):
    return RunFolder(workdir).checkpoints.restore_model()


def assert_trees(a, b, atol=0.0, rtol=0.0):
    assert jax.tree.leaves(a)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol, atol, equal_nan=False), a, b)


def assert_same_run(a, b):
    assert_trees(weights(a), weights(b))
    assert without_speed(metrics(a)) == without_speed(metrics(b))
    scores = [json.loads((run / "eval.json").read_text()) | {"data": ""} for run in (a, b)]
    assert scores[0] == scores[1]


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def cli(*words):
    return main([str(word) for word in words])
