import json
import shutil

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers import FAST, assert_trees, metrics, weights, write_photos
from jax import lax

import rootleaf
from rootleaf import nets
from rootleaf.methods.finetune import pretrained

OTHER_COLOURS = {"plum": (120, 30, 140), "lemon": (230, 220, 60)}


def torch_resnet18(x, tensors):
    """ResNet-18 as PyTorch lays it out, in NCHW. Tensors that it lacks are drawn and added."""
    rng = np.random.default_rng(0)

    def get(name, draw):
        if name not in tensors:
            tensors[name] = draw().astype(np.float32)
        return tensors[name]

    def conv_norm(x, conv, norm, features, size, stride):
        shape = features, x.shape[1], size, size
        kernel = get(f"{conv}.weight", lambda: rng.normal(0, np.prod(shape[1:]) ** -0.5, shape))
        x = lax.conv(x, kernel, (stride, stride), [(size // 2,) * 2] * 2)
        gain, bias, mean, var = (
            get(f"{norm}.{name}", lambda: rng.uniform(0.5, 1.5, features))[:, None, None]
            for name in ("weight", "bias", "running_mean", "running_var")
        )
        return (x - mean) / (var + 1e-5) ** 0.5 * gain + bias

    x = conv_norm(x, "conv1", "bn1", 64, 7, 2).clip(0)
    padding = [(0, 0), (0, 0), (1, 1), (1, 1)]
    x = lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), padding)
    for stage in range(4):
        for block in range(2):
            at, width, stride = f"layer{stage + 1}.{block}", 64 << stage, 1 + (stage and not block)
            y = conv_norm(x, f"{at}.conv1", f"{at}.bn1", width, 3, stride).clip(0)
            y = conv_norm(y, f"{at}.conv2", f"{at}.bn2", width, 3, 1)
            if stride == 2:
                x = conv_norm(x, f"{at}.downsample.0", f"{at}.downsample.1", width, 1, 2)
            x = (x + y).clip(0)
    head = get("fc.weight", lambda: rng.normal(0, 0.05, (7, 512)))
    return x.mean((2, 3)) @ head.T + get("fc.bias", lambda: rng.normal(size=7))


@pytest.fixture(scope="module")
def tensors():
    drawn = {"bn1.num_batches_tracked": np.array(5)}
    jax.eval_shape(lambda x: torch_resnet18(x, drawn), np.zeros((1, 3, 32, 32), np.float32))
    return drawn


@pytest.fixture
def weights_file(tensors, tmp_path):
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_imported_weights_compute_what_they_did(tensors, weights_file):
    model, variables = pretrained.import_weights(str(weights_file))
    x = np.random.default_rng(0).standard_normal((2, 40, 40, 3), np.float32)
    ours = jax.jit(lambda v: nets.build(model, 7).apply(v, x, train=False))(variables)
    expected = jax.jit(torch_resnet18)(x.transpose(0, 3, 1, 2), tensors)
    np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-4)


def test_vgg_names_and_its_flattening_order():
    layers = [("group1", "conv2"), ("group3", "conv1"), ("group5", "conv3"), ("dense2",)]
    names = [pretrained._their_name("vgg16", ("params", "backbone", *at, "bias")) for at in layers]
    assert names == [
        "features.2.bias",
        "features.10.bias",
        "features.28.bias",
        "pre_logits.fc2.bias",
    ]
    rng = np.random.default_rng(0)
    theirs, x = rng.normal(size=(4, 3 * 49)), rng.normal(size=(7, 7, 3))
    ours = pretrained._our_layout("pre_logits.fc1.weight", theirs, 2)
    np.testing.assert_allclose(x.ravel() @ ours, theirs @ x.transpose(2, 0, 1).ravel(), atol=1e-5)


def test_a_hub_name_brings_its_own_scaling_and_lookalikes_are_refused(weights_file, monkeypatch):
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda _, file: weights_file.with_name(file)
    )
    card = {"architecture": "resnet18", "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.2] * 3}}
    weights_file.with_name("config.json").write_text(json.dumps(card))
    assert pretrained.import_weights("someone/model")[1]["scaling"]["std"].tolist() == [51] * 3
    weights_file.with_name("config.json").write_text('{"architecture": "resnetblur18"}')
    with pytest.raises(rootleaf.UserError, match="is not one of timm's"):
        pretrained.import_weights("someone/model")


def test_wrong_weights_are_explained(tensors, tmp_path):
    path = tmp_path / "w.safetensors"
    with pytest.raises(rootleaf.UserError, match="none there"):
        pretrained.import_weights(str(path))
    path.write_bytes(b"PK a PyTorch file")
    with pytest.raises(rootleaf.UserError, match="whole safetensors file"):
        pretrained.import_weights(str(path))
    safetensors.numpy.save_file(tensors | {"layer1.0.se.weight": np.zeros(1)}, path)
    with pytest.raises(rootleaf.UserError, match=r"differs in layer1\.0\.se\.weight"):
        pretrained.import_weights(str(path))


def test_a_cpu_trains_the_head_alone_and_resumes_without_the_weights(
    photos, weights_file, tmp_path
):
    settings = {"weights": weights_file, "image_size": 32, "batch_size": 8, "epochs": 5}
    imported = pretrained.import_weights(str(weights_file))[1]
    score = rootleaf.train("finetune", photos, tmp_path / "whole", **settings)
    rootleaf.train("finetune", photos, tmp_path / "parts", **settings, max_steps=7)
    weights_file.unlink()
    rootleaf.train("finetune", photos, tmp_path / "parts", **settings)

    final = weights(tmp_path / "whole")
    assert_trees(weights(tmp_path / "parts"), final)
    assert_trees(final["params"]["backbone"], imported["params"]["backbone"])
    assert_trees(final["batch_stats"], imported["batch_stats"])
    assert score.top1 == 1
    # Training scored embeddings; this runs the assembled network on the images.
    assert rootleaf.evaluate(tmp_path / "whole").loss == pytest.approx(score.loss, abs=1e-3)


def test_a_users_run_is_a_starting_point_for_new_classes(trained, tmp_path):
    data = write_photos(tmp_path / "data", {"train": 21, "val": 3}, OTHER_COLOURS)
    start = shutil.copytree(trained, tmp_path / "start")
    run = tmp_path / "run"
    score = rootleaf.train("finetune", data, run, weights=start, freeze=False, **FAST)
    assert (score.top1, rootleaf.load(run).classes) == (1, ["lemon", "plum"])
    before, after = (weights(path)["params"]["backbone"]["stem"]["kernel"] for path in (start, run))
    assert 0 < np.abs(after - before).max() < 0.01
    for kept in ("scaling", "batch_stats"):
        assert_trees(weights(run)[kept], weights(start)[kept])
    assert metrics(run)[0]["loss"] < np.log(2) / 2  # the head starts out better than chance
    with pytest.raises(rootleaf.UserError, match="works only at 8"):
        rootleaf.train("finetune", data, tmp_path / "other", weights=start, image_size=16)
    with pytest.raises(rootleaf.UserError, match="weights was"):
        rootleaf.train("finetune", data, run, weights=run, freeze=False, **FAST)


def test_a_flag_that_equals_the_usual_value_still_overrides_the_parents(photos, tmp_path):
    theirs = {"fit": "crop", "interpolation": "nearest"}
    rootleaf.train("tiny", photos, tmp_path / "a", preprocess=theirs, max_steps=1, **FAST)
    ours = {"weights": tmp_path / "a", "preprocess": {"fit": "stretch"}, "max_steps": 1}
    rootleaf.train("finetune", photos, tmp_path / "b", **ours)
    decoder = rootleaf.load(tmp_path / "b").decoder
    assert (decoder.fit, decoder.interpolation) == ("stretch", "nearest")


def test_augmentation_that_a_frozen_backbone_would_ignore_is_refused(trained, photos, tmp_path):
    with pytest.raises(rootleaf.UserError, match="freeze=false"):
        rootleaf.train("finetune", photos, tmp_path, weights=trained, augment={"mixup": 0.2})


def test_a_flag_that_the_weights_would_overrule_is_refused(trained, photos, tmp_path):
    with pytest.raises(rootleaf.UserError, match=r"model\.dropout is 0\.5, but `weights` decides"):
        rootleaf.train("tiny", photos, tmp_path, weights=trained, model={"dropout": 0.5})
