import csv
import json
import math
import shutil
import subprocess
import sys

import jax
import numpy as np
import onnxruntime
import pytest
from helpers import (
    assert_trees,
    cli,
    metrics,
    recipe,
    snapshot,
    weights,
    without_speed,
    write_photos,
)

import rootleaf
from rootleaf import UserError
from rootleaf.inference import root_and_leaves as joint
from rootleaf.input_pipeline.groups import Taxonomy
from rootleaf.methods.hierarchy.group_loss import loss_with_groups
from rootleaf.settings.networks import leaf_network, main_network, parameter_count
from rootleaf.training.step import SupervisedLearner

# Leaves of two, three and two classes. The third group has one class, and so no leaf.
COLOURS = {
    "blue/dark": (30, 30, 120),
    "blue/light": (110, 110, 215),
    "green/dark": (30, 110, 30),
    "green/light": (130, 215, 130),
    "green/lime": (130, 215, 0),
    "grey/mid": (128, 128, 128),
    "red/dark": (120, 30, 30),
    "red/light": (215, 110, 110),
}
GROUPS = ["blue", "green", "grey", "red"]
GROUP_OF = np.array([0, 0, 1, 1, 1, 2, 3, 3])
SMALL = {"image_size": 8, "batch_size": 8, "epochs": 3, "augment": {"shift": 0.0}}
FLAGS = ["--config=hierarchy_tiny", "--config.image_size=8", "--config.batch_size=8"]
FLAGS += ["--config.epochs=3", "--config.augment.shift=0"]
NETWORKS = ["", "leaves/1", "leaves/2", "leaves/4"]


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("nested"), {"train": 12, "test": 3}, COLOURS)


@pytest.fixture(scope="module")
def run(nested, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("leaves")
    rootleaf.train("hierarchy_tiny", nested, workdir, **SMALL)
    return workdir


@pytest.fixture(scope="module")
def shared(nested, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("shared")
    hierarchy = {"kind": "shared", "group_loss": 0.5}
    rootleaf.train("hierarchy_tiny", nested, workdir, hierarchy=hierarchy, **SMALL)
    return workdir


@pytest.fixture(scope="module")
def images(nested):
    return sorted(nested.glob("test/*/*/*"))


@pytest.fixture(params=["run", "shared"])
def either(request):
    return request.getfixturevalue(request.param)


def assert_same_run(a, b):
    for network in NETWORKS:
        assert_trees(weights(a / network), weights(b / network))
        assert without_speed(metrics(a / network)) == without_speed(metrics(b / network))


def test_the_papers_counts_and_shapes():
    config = recipe("hierarchy_10k", hierarchy={"root_outputs": 128, "leaf_outputs": 256})
    taxonomy = Taxonomy([str(i % 47) for i in range(470)], [""] * 470)
    root, leaf = main_network(config, 470, taxonomy), leaf_network(config, taxonomy)
    assert [parameter_count(network, 225) for network in (root, leaf)] == [71_306_752, 20_946_048]
    fitted = main_network(recipe("hierarchy_10k"), 470, taxonomy)
    assert parameter_count(fitted, 225) == 71_044_480 + 2049 * 47

    def stages(network):
        x = jax.ShapeDtypeStruct((1, 257, 257, 3), np.float32)
        options = {"train": False, "capture_intermediates": True, "mutable": True}
        seen = jax.eval_shape(lambda x: network.init(jax.random.key(0), x, **options), x)
        seen = seen["intermediates"]["backbone"]
        outputs = [seen["stage1"]["conv1"], *(seen[k] for k in seen if "stage" in k), seen["mix"]]
        return [output["__call__"][0].shape[2:] for output in outputs]

    assert stages(root) == [
        (223, 64),
        (111, 64),
        (55, 128),
        (27, 256),
        (13, 384),
        (7, 512),
        (7, 256),
    ]
    assert stages(leaf) == [(111, 64), (55, 64), (27, 128), (13, 256), (7, 384), (7, 128)]
    assert stages(leaf.with_backbone(pooling="stochastic")) == stages(leaf)


def test_scores_follow_from_the_joint_probabilities(either, images):
    model, score = rootleaf.load(either), rootleaf.evaluate(either)
    assert (model.classes, model.groups) == ([*COLOURS], GROUPS)
    joint, labels = model.probabilities(images), np.repeat(np.arange(8), 3)
    groups = joint @ np.eye(4)[GROUP_OF]
    np.testing.assert_allclose(joint.sum(1), 1, atol=1e-5)
    np.testing.assert_allclose(model.group_probabilities(images), groups, atol=1e-5)
    assert score.top1 == np.mean(joint.argmax(1) == labels) > 0.5
    assert score.top5 == np.mean((np.argsort(-joint)[:, :5] == labels[:, None]).any(1))
    assert score.loss == pytest.approx(-np.log(joint[np.arange(24), labels]).mean(), rel=1e-4)
    assert score.group_top1 == np.mean(groups.argmax(1) == GROUP_OF[labels])
    assert json.loads((either / "eval.json").read_text())["group_top1"] == score.group_top1


def test_each_level_is_scored_by_itself(nested, tmp_path, images):
    score = rootleaf.train("hierarchy_tiny", nested, tmp_path, max_steps=2, **SMALL)
    model, labels = rootleaf.load(tmp_path), np.repeat(np.arange(8), 3)
    joint, routes = model.probabilities(images), model.group_probabilities(images).argmax(1)

    def accuracy_within(groups):
        return np.mean(np.where(groups[:, None] == GROUP_OF, joint, 0).argmax(1) == labels)

    assert score.routed_top1 == accuracy_within(routes) <= score.group_top1
    assert score.leaf_top1 == accuracy_within(GROUP_OF[labels]) > score.routed_top1


def test_exact_routed_and_group_answers(either, images):
    model = rootleaf.load(either)
    noise = np.random.default_rng(0).integers(256, size=(20, 1, 1, 3), dtype=np.uint8)
    pictures = [*images, *noise]
    joint, groups = model.probabilities(pictures), model.group_probabilities(pictures)
    torn = np.argmax(groups.max(1) - joint.max(1))  # far surer of its group than of its class
    least = float(groups[torn].max() + joint[torn].max()) / 2
    exact, routed, wide, unsure = (
        model.predict(pictures, 4, **options)
        for options in ({}, {"search": "routed"}, {"level": "group"}, {"min_probability": least})
    )
    for i, best in enumerate(np.argsort(-joint)):
        assert [p.label for p in exact[i]] == [model.classes[label] for label in best[:4]]
        np.testing.assert_allclose([p.probability for p in exact[i]], joint[i, best[:4]], 1e-3)
        inside = best[GROUP_OF[best] == groups[i].argmax()]
        assert [p.label for p in routed[i]] == [model.classes[label] for label in inside]
        assert wide[i][0].label == GROUPS[groups[i].argmax()]
        assert unsure[i] == (wide[i] if joint[i].max() < least <= groups[i].max() else exact[i])
    assert {answer[0].level for answer in unsure} == {"class", "group"}


def test_the_root_runs_with_no_leaves(run, images, tmp_path, capsys):
    shutil.copytree(run, tmp_path / "root", ignore=shutil.ignore_patterns("leaves"))
    assert cli("predict", "--workdir", tmp_path / "root", "--level=group", images[0]) == 0
    assert [*csv.reader(capsys.readouterr().out.splitlines())][1][2] == "blue"
    assert cli("predict", "--workdir", tmp_path / "root", images[0]) == 2
    assert "Leaf 1 (blue)" in capsys.readouterr().err
    assert cli("predict", "--workdir", run, "--min_probability=0.9", images[0]) == 0
    assert capsys.readouterr().out.startswith("path,rank,label,probability,level")


def test_leaves_are_dropped_to_fit_the_limit(run, images, monkeypatch):
    expected, reads = rootleaf.load(run).probabilities(images), []
    read = joint.RootAndLeaves.read_leaf
    monkeypatch.setattr(
        joint.RootAndLeaves, "read_leaf", lambda s, g: reads.append(g) or read(s, g)
    )
    monkeypatch.setattr(joint.RootAndLeaves, "_leaf_bytes", 3 * 10**11)
    for limit_gb, loads in (1000, 6), (2000, 3):
        model = rootleaf.load(run, limit_gb)
        reads.clear()
        for _ in range(2):
            np.testing.assert_array_equal(model.probabilities(images), expected)
        assert len(reads) == loads
    with pytest.raises(UserError, match="needs about"):
        rootleaf.load(run, 0.1).probabilities(images)


@pytest.mark.parametrize("options", [{}, {"level": "group"}, {"group": "green"}])
def test_export(either, images, tmp_path, options):
    rootleaf.export(either, tmp_path / "m.onnx", **options)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    joint = rootleaf.load(either).probabilities(images)
    names, expected = [*COLOURS], joint
    if "level" in options:
        names, expected = GROUPS, joint @ np.eye(4)[GROUP_OF]
    if "group" in options:
        names, expected = names[2:5], joint[:, 2:5] / joint[:, 2:5].sum(1, keepdims=True)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == names
    (actual,) = session.run(None, {"images": np.array([*map(rootleaf.read_image, images)])})
    np.testing.assert_allclose(actual, expected, atol=0.03)


def test_a_flat_run_has_no_groups_to_ask_for(trained, images):
    with pytest.raises(UserError, match="not in groups"):
        rootleaf.load(trained).predict(images, level="group")


def test_leaves_share_one_program_and_warm_ones_start_from_the_first(nested, tmp_path, monkeypatch):
    traces, step = [], SupervisedLearner.train_on_blocks
    monkeypatch.setattr(
        SupervisedLearner, "train_on_blocks", lambda *given: traces.append(1) or step(*given)
    )
    rootleaf.train(
        "hierarchy_tiny", nested, tmp_path, leaves={"warm_learning_rate": 1e-20}, **SMALL
    )
    assert len(traces) == 2  # one for the root
    first, second, last = (weights(tmp_path / network)["params"] for network in NETWORKS[1:])
    assert_trees(last["backbone"], first["backbone"], atol=1e-12)
    assert np.abs(last["head"]["kernel"] - first["head"]["kernel"]).min() > 0
    assert np.abs(last["head"]["kernel"] - second["head"]["kernel"]).min() > 0
    assert first["head"]["bias"][2] < -1e8 < second["head"]["bias"].min()
    assert [metrics(tmp_path / network)[-1]["step"] for network in NETWORKS] == [36, 9, 15, 9]
    assert not (tmp_path / "leaves/3").exists()


def test_raising_max_steps_gives_the_unbroken_run(run, nested, tmp_path, capsys):
    for limit in 4, 10:  # the first cuts the first leaf short, so the warm leaves begin again
        rootleaf.train("hierarchy_tiny", nested, tmp_path, max_steps=limit, **SMALL)
    assert capsys.readouterr().err.count("starts again") == 2
    rootleaf.train("hierarchy_tiny", nested, tmp_path, **SMALL)
    said = capsys.readouterr().err
    assert ("Leaf 1" not in said, said.count("Resuming from step 10")) == (True, 2)
    assert_same_run(tmp_path, run)


def test_parts_fill_one_folder_in_any_order(run, nested, tmp_path, capsys):
    words = ["train", *FLAGS, "--data", nested, "--workdir", tmp_path]
    assert cli(*words, "--part=3/3") == 0
    assert "still to train the root, leaf 4" in capsys.readouterr().err
    assert cli(*words, "--part=1/3", "--config.seed=1") == 2
    command = [sys.executable, "-m", "rootleaf", *map(str, words)]
    processes = [subprocess.Popen([*command, f"--part={i}/2"]) for i in (0, 1)]
    assert [process.wait() for process in processes] == [0, 0]
    assert_same_run(tmp_path, run)
    assert json.loads((tmp_path / "eval.json").read_text())["count"] == 24


def test_a_shorter_plan_deletes_nothing(nested, tmp_path):
    options = SMALL | {"schedule": {"kind": "constant"}}
    rootleaf.train("hierarchy_tiny", nested, tmp_path, **options | {"epochs": 9, "max_steps": 14})
    before = [snapshot(tmp_path / network / "state") for network in NETWORKS]
    rootleaf.train("hierarchy_tiny", nested, tmp_path, **options | {"epochs": 1})
    assert [snapshot(tmp_path / network / "state") for network in NETWORKS] == before
    assert json.loads((tmp_path / "run.json").read_text())["config"]["epochs"] == 9


def test_parts_with_weights_and_a_lost_groups_file_equal_one_process(shared, nested, tmp_path):
    (groups := tmp_path / "g.csv").write_text("".join(f"{n},{n.split('/')[0]}\n" for n in COLOURS))
    options = SMALL | {"weights": shared, "epochs": 1}
    rootleaf.train("hierarchy_tiny", nested, tmp_path / "a", groups=groups, **options)
    rootleaf.train("hierarchy_tiny", nested, tmp_path / "b", "1/2", groups=groups, **options)
    groups.unlink()
    rootleaf.train("hierarchy_tiny", nested, tmp_path / "b", "2/2", **options)
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_regrouping_a_run_is_refused(run, nested, tmp_path, capsys):
    rows = "".join(f"{name},{name.split('/')[0].replace('grey', 'red')}\n" for name in COLOURS)
    (tmp_path / "g.csv").write_text(rows)
    before = snapshot(run)
    assert cli("train", *FLAGS, "--workdir", run, "--config.groups", tmp_path / "g.csv") == 2
    assert "changed group: grey/mid" in capsys.readouterr().err
    assert snapshot(run) == before


def test_the_root_starts_from_an_earlier_run_and_leaves_from_the_root(shared, nested, tmp_path):
    leaves = {"from_scratch": 0, "warm_start": "root", "warm_learning_rate": 1e-20}
    options = {
        "weights": shared,
        "freeze": True,
        "leaves": leaves,
        "hierarchy": {"root_outputs": 6},
    }
    score = rootleaf.train("hierarchy_tiny", nested, tmp_path, **options, **SMALL)
    assert score.group_top1 > 0.5  # twice chance
    for network in NETWORKS:
        ours, theirs = (
            weights(path)["params"]["backbone"] for path in (tmp_path / network, shared)
        )
        assert_trees(ours, theirs, atol=1e-12)


@pytest.mark.parametrize("freeze", [True, False])
def test_a_shared_trunk_trains_on_an_earlier_backbone(run, nested, tmp_path, freeze):
    options = {"weights": run, "freeze": freeze, "optimizer": {"learning_rate": 0.02}}
    score = rootleaf.train("hierarchy_shared", nested, tmp_path, **options, **SMALL)
    assert score.group_top1 > 0.7
    assert rootleaf.evaluate(tmp_path).loss == pytest.approx(score.loss, rel=1e-3)
    assert np.abs(weights(tmp_path)["params"]["group_head"]["kernel"]).max() > 0


def test_the_papers_recipe_mixes_pretrained_and_supervised_leaves(nested, tmp_path):
    unlabelled = shutil.copytree(nested, tmp_path / "unlabelled")
    network = {"width": 2, "dense_widths": (8,)}
    leaves = {"model": network | {"pooling": "stochastic"}, "learning_rate": 1e-20}
    pretrain = {"targets": "2", "epochs": 2, "data": unlabelled, "max_images": 30}
    options = {"model": network, "leaves": leaves, "pretrain": pretrain, "max_steps": 6}
    options |= {"image_size": 33, "batch_size": 8, "split": {"validation_fraction": 0}}
    rootleaf.train("hierarchy_10k", nested, tmp_path / "run", **options)
    for layer in 1, 2:
        folder = tmp_path / f"run/pretrain/leaves/layer{layer}"
        assert [(p["step"], p["epoch"]) for p in metrics(folder)][-1] == (6, 2)
        assert (folder / "filters.png").exists()
        for leaf, pretrained in ("1", False), ("2", True):
            stage = weights(tmp_path / "run/leaves" / leaf)["params"]["backbone"][f"stage{layer}"]
            filters = weights(folder)["params"]["kernel"]
            likeness = np.corrcoef(stage["conv1"]["kernel"].flat, filters.flat)
            assert math.isclose(likeness[0, 1], 1, abs_tol=1e-4) == pretrained


def test_a_cdbn_stays_frozen_and_its_pretraining_resumes(nested, tmp_path):
    model = {"widths": (4, 4), "dense_widths": (16,)}
    options = {"model": model, "image_size": 16, "batch_size": 8, "epochs": 2}
    options |= {"pretrain": {"epochs": 2}, "optimizer": {"l2": 0.01}, "hierarchy": {"kind": "flat"}}
    rootleaf.train("hierarchy_cdbn", nested, tmp_path / "a", levels=2, **options)
    for limit in 13, None:
        rootleaf.train(
            "hierarchy_cdbn", nested, tmp_path / "b", levels=2, max_steps=limit, **options
        )
    assert_trees(weights(tmp_path / "a"), weights(tmp_path / "b"))
    frozen = weights(tmp_path / "a")["params"]["backbone"]["frozen"]
    for layer in 1, 2:
        a, b = (tmp_path / name / f"pretrain/root/layer{layer}" for name in "ab")
        assert without_speed(metrics(a)) == without_speed(metrics(b))
        assert_trees(frozen[f"conv{layer}"]["kernel"], weights(a)["params"]["kernel"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--part=3/2", "must be I/N"),
        ("--part=1/2 --config.hierarchy.kind=shared", "has one network"),
        ("--config.hierarchy.leaf_outputs=2", "but 3 are needed"),
        ("--config.pretrain.targets=gren", "Did you mean 'green'?"),
        ("--config.pretrain.targets=2 --config.pretrain.data=/no/such", "pretrain.data takes"),
        ("--config.leaves.from_scratch=0", "must be root"),
        ("--config.leaves.model.name=katole_leaf", "katole_leaf needs 33"),
        (
            "--config.leaves.model.name=simple_cnn --config.leaves.warm_start=root",
            "another network",
        ),
        (
            "--config.leaves.model.name=resnet --config.pretrain.targets=1 --config.image_size=32",
            "no layer",
        ),
        ("--config.leaves.model.name=cdbn --config.image_size=16", "must be among"),
    ],
)
def test_mistakes_come_before_any_training(nested, tmp_path, capsys, flags, message):
    assert cli("train", *FLAGS, "--data", nested, "--workdir", tmp_path / "r", *flags.split()) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "r").exists()


def test_a_loaded_hierarchy_never_joins_its_root_to_newer_leaves(nested, images, tmp_path):
    rootleaf.train("hierarchy_tiny", nested, tmp_path, max_steps=1, **SMALL)
    model = rootleaf.load(tmp_path)
    rootleaf.train("hierarchy_tiny", nested, tmp_path, max_steps=2, **SMALL)
    with pytest.raises(rootleaf.UserError, match="Load it again"):
        model.probabilities(images)
    np.testing.assert_allclose(np.exp(rootleaf.load(tmp_path).logits(images)).sum(1), 1, atol=1e-5)


def test_the_group_loss_is_the_cross_entropy_of_the_summed_probabilities():
    config = recipe("hierarchy_shared", label_smoothing=0.0)
    loss = loss_with_groups(config, Taxonomy(["a", "b", "a"], [""] * 3))
    logits, targets = np.log([[0.2, 0.5, 0.3]] * 2), np.array([[1, 0, 0], [0, 0.5, 0.5]])
    expected = -np.log([0.2, 0.15**0.5]) - 0.5 * np.log(0.5)
    np.testing.assert_allclose(loss(logits, targets), expected, rtol=1e-6)
