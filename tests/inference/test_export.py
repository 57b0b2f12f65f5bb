import json
import subprocess
import sys

import jax
import jax.export
import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import CLASSES, cli, picture

import rootleaf
from rootleaf import nets
from rootleaf.inference import export, resizing
from rootleaf.inference.onnx_graph import to_onnx
from rootleaf.input_pipeline.decoding import Decoder
from rootleaf.settings.networks import shapes_of

WITHOUT_JAX = """
import json, sys
sys.modules["jax"] = sys.modules["rootleaf"] = None
import numpy as np, onnxruntime
from PIL import Image
session = onnxruntime.InferenceSession(sys.argv[1])
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
images = np.stack([Image.open(path) for path in sys.argv[2:]])
print(*(classes[i] for i in session.run(None, {"images": images})[0].argmax(1)))
"""


def run_onnx(function, signature, x):
    graph = to_onnx(jax.make_jaxpr(function)(signature), "x", "y")
    onnx.checker.check_model(graph, full_check=True)
    session = onnxruntime.InferenceSession(
        graph.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    return session.run(None, {"x": x})[0]


@pytest.mark.parametrize(
    ("model", "size"),
    [
        ({"name": "simple_cnn", "widths": (4, 4, 4), "dense_widths": (8,)}, 11),
        ({"name": "cifar_resnet", "depth": 8, "width": 4}, 10),
        ({"name": "vgg16", "width": 2, "dense_widths": (8,), "grid": 3}, 64),
        ({"name": "resnet", "depth": 18}, 34),
        ({"name": "katole_root", "width": 4, "dense_widths": (8,)}, 36),
        ({"name": "katole_leaf", "width": 4, "dense_widths": (8,), "pooling": "stochastic"}, 50),
        ({"name": "cdbn", "widths": (4, 4), "dense_widths": (8,)}, 21),
    ],
)
def test_every_family_translates_to_onnx(model, size):
    network, rng = nets.build(model, 3), np.random.default_rng(0)

    def draw(path, leaf):
        if path[-1].key != "kernel":
            return rng.uniform(0.1, 1, leaf.shape).astype(np.float32)
        return rng.standard_normal(leaf.shape, np.float32) * (2 * leaf.shape[-1] / leaf.size) ** 0.5

    variables = jax.tree.map_with_path(draw, shapes_of(network, (size, size, 3)))
    x = rng.standard_normal((3, size, size, 3), np.float32)
    signature = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"b, {size}, {size}, 3"), np.float32)

    def logits(x, variables=variables):
        return network.apply(variables, x, train=False)

    expected = jax.jit(logits)(x, variables)
    assert np.abs(expected[0] - expected[1]).max() > 1e-3
    np.testing.assert_allclose(run_onnx(logits, signature, x), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("interpolation", "levels"), [("bilinear", 1), ("nearest", 0)])
@pytest.mark.parametrize("shape", [(15, 15), (50, 37), (1, 9)])
@pytest.mark.parametrize("fit", ["stretch", "crop"])
def test_the_exported_resize_is_the_decoders(interpolation, levels, shape, fit):
    decoder, image = Decoder(15, interpolation, fit=fit), picture(0, shape=shape)
    actual = run_onnx(lambda x: resizing.resize(x, decoder), export._signature(), image[None])[0]
    assert np.abs(actual - decoder(image)).max() <= levels
    assert np.mean(actual != decoder(image)) < 0.1


@pytest.mark.slow
def test_onnx_names_the_classes_without_jax(trained, photos, tmp_path):
    assert (
        cli("export", "--workdir", trained, "--format=onnx", "--output", tmp_path / "m.onnx") == 0
    )
    paths = sorted(photos.glob("val/*/*"))
    command = [sys.executable, "-c", WITHOUT_JAX, tmp_path / "m.onnx", *paths]
    predicted = [CLASSES[i] for i in rootleaf.load(trained).probabilities(paths).argmax(1)]
    assert subprocess.check_output(command, text=True).split() == predicted
    assert set(predicted) == set(CLASSES)


def test_stablehlo_takes_any_batch_and_carries_the_classes(trained, tmp_path):
    with pytest.raises(rootleaf.UserError, match="must not end in"):
        rootleaf.export(trained, tmp_path / "m.onnx", "stablehlo")
    rootleaf.export(trained, tmp_path / "m.stablehlo")
    exported = jax.export.deserialize(bytearray((tmp_path / "m.stablehlo").read_bytes()))
    images = np.stack([picture(i, shape=(8, 8)) for i in range(3)])
    outputs = exported.call(images)
    expected = rootleaf.load(trained).probabilities(images)
    np.testing.assert_allclose(outputs["probabilities"], expected, atol=1e-5)
    assert json.loads(bytes(np.asarray(outputs["classes"]))) == CLASSES
    assert exported.platforms == ("cpu", "cuda", "tpu")


def test_an_export_that_differs_is_not_kept(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "resize", lambda x, decoder: 255 - resizing.resize(x, decoder))
    earlier = onnx.ModelProto(ir_version=8, producer_name="rootleaf").SerializeToString()
    (tmp_path / "m.onnx").write_bytes(earlier)
    with pytest.raises(rootleaf.UserError, match="differs from the checkpoint"):
        rootleaf.export(trained, tmp_path / "m.onnx")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [earlier]


def test_a_name_of_another_format_is_refused(trained, tmp_path):
    with pytest.raises(rootleaf.UserError, match=r"no \.tflite export"):
        rootleaf.export(trained, tmp_path / "m.tflite")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", ["onnx", "stablehlo"])
def test_only_our_own_exports_are_written_over(trained, tmp_path, format):
    path = tmp_path / "model.bin"
    others_stablehlo = jax.export.export(jax.jit(lambda x: {"probabilities": x}))(1.0).serialize()
    others_onnx = onnx.ModelProto(ir_version=8, producer_name="pytorch").SerializeToString()
    for content in (b"my thesis", picture(0).tobytes(), others_stablehlo, others_onnx):
        path.write_bytes(content)
        with pytest.raises(rootleaf.UserError, match="not an export of ours"):
            rootleaf.export(trained, path, format)
        assert path.read_bytes() == content
    path.write_bytes(b"")  # as `tempfile` makes it
    rootleaf.export(trained, path, format)
    assert rootleaf.export(trained, path, "onnx") < 0.02
    assert onnx.load(path, format="protobuf").producer_name == "rootleaf"


@pytest.mark.parametrize("name", ["m.onnx", "m.stablehlo"])
def test_a_network_that_needs_a_fixed_batch_is_explained(trained, tmp_path, monkeypatch, name):
    monkeypatch.setattr(export, "resize", lambda x, _: [x[i] for i in range(x.shape[0])])
    with pytest.raises(rootleaf.UserError, match="cannot be traced with a symbolic"):
        rootleaf.export(trained, tmp_path / name)
