import json
import os
import shutil

import jax
import numpy as np
import pytest
from helpers import FAST, FAST_FLAGS, cli, metrics, recipe, write_photos
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from playwright.sync_api import sync_playwright
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix

import rootleaf
from rootleaf import nets
from rootleaf.inference.heat_maps import evidence
from rootleaf.input_pipeline.scaling import UNIT
from rootleaf.reports.confusion import calibration, confusion
from rootleaf.settings.networks import shapes_of

pytestmark = pytest.mark.reports

AWKWARD = {
    "<script>/<script>alert(1)": (200, 40, 40),
    '<script>/"><img src=x>': (200, 40, 40),  # alike, so that there are mistakes to show
    "$x$/$x$": (40, 60, 180),
    "$x$/{{ 7 * 7 }} 猫" + "w" * 80: (40, 60, 180),
}


@pytest.fixture(scope="module")
def open_page():
    browser = (
        os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    )
    if not browser:
        if os.environ.get("ROOTLEAF_CI"):
            pytest.fail("CI must have Chromium")
        pytest.skip("set CHROMIUM, or put chromium on PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    quiet += ["--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=browser, args=quiet)

        def open_page(path, width):
            """Return the page's text, having checked that it stands alone and fits."""
            page = chromium.new_page(offline=True, viewport={"width": width, "height": 800})
            events = []
            for event in "console", "pageerror", "dialog", "requestfailed":
                page.on(event, lambda what: events.append(what))
            page.on("request", lambda r: r.url.startswith(("file:", "data:")) or events.append(r))
            page.goto(path.as_uri())
            page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
            assert not events
            assert page.locator("script").count() == 0
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            return page.inner_text("body")

        yield open_page


@pytest.fixture(scope="module")
def awkward_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("awkward")
    data = write_photos(folder / "data", {"train": 8, "test": 4}, AWKWARD)
    options = {"image_size": 8, "log_gradient_norms": True, "pretrain": {"targets": "1"}}
    rootleaf.train("hierarchy_tiny", data, folder / "<b>run", **options, **FAST)
    return folder / "<b>run"


@pytest.mark.parametrize("width", [1280, 360])
def test_a_report_stands_alone_and_names_stay_text(open_page, awkward_run, width):
    text = open_page(awkward_run / "report.html", width)
    sections = (
        "confident mistakes",
        "Most confused",
        "Gradient norm",
        "Each leaf's",
        "CRBM",
        "<b>run",
    )
    assert all(part in text for part in (*AWKWARD, *sections))
    assert f"{json.loads((awkward_run / 'eval.json').read_text())['top1']:.2%}" in text


def test_a_run_with_nothing_held_out_has_a_report(open_page, tmp_path):
    data = write_photos(tmp_path / "data", {"": 14})
    rootleaf.train("tiny", data, tmp_path / "run", split={"validation_fraction": 0}, **FAST)
    assert "no score" in open_page(tmp_path / "run/report.html", 1280)


def test_seeds_are_compared_as_one_family(open_page, awkward_run, photos, tmp_path, capsys):
    words = ["train", "--config=tiny", "--data", photos, *FAST_FLAGS, "--config.report=false"]
    words += ["--config.max_steps=7", "--workdir", tmp_path / "$x$"]
    assert cli(*words, "--seeds=3,4") == 0
    losses = [json.loads(p.read_text())["loss"] for p in tmp_path.glob("*/seed-[34]/eval.json")]
    spread = f"{np.mean(losses):.4f} ± {np.std(losses, ddof=1):.4f}"
    assert losses[0] != losses[1]
    assert spread in capsys.readouterr().out

    shutil.copytree(tmp_path / "$x$/seed-3", tmp_path / "copy")
    assert cli("compare", tmp_path, awkward_run, "--output", tmp_path / "c.html") == 0
    assert len(capsys.readouterr().out.splitlines()) == 4  # a copy is not a third seed
    text = open_page(tmp_path / "c.html", 360)
    assert all(part in text for part in (spread, "$x$", "<b>run", "hierarchy.kind"))
    assert cli(*words[:-1], tmp_path / "copy", "--seeds=0,1") == 2
    assert cli("compare", tmp_path / "none") == 2


def test_logged_gradient_norms_are_the_updates_under_plain_sgd(photos, tmp_path):
    options = {"optimizer": {"name": "sgd", "momentum": 0, "l2": 0}, "log_gradient_norms": True}
    heads = []
    for steps in 1, 2:
        rootleaf.train("tiny", photos, tmp_path, max_steps=steps, report=False, **options, **FAST)
        heads.append(rootleaf.load(tmp_path).networks.variables["params"]["head"]["kernel"])
    moved = np.linalg.norm(heads[1] - heads[0]) / 0.01
    assert metrics(tmp_path)[-1]["gradient_norm/head"] == pytest.approx(moved, rel=1e-3)


def test_one_run_scores_with_and_without_reestimation(trained, photos, tmp_path):
    scores = [
        rootleaf.train(
            "tiny",
            photos,
            tmp_path / mode,
            reestimate_batch_norm=mode,
            max_steps=6,
            report=False,
            **FAST,
        )
        for mode in ("true", "false")
    ]
    assert scores[0].top1_before_reestimation == scores[1].top1 < scores[0].top1


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.integers(0, 99)), min_size=1))
def test_confusion_and_calibration_match_scikit_learn(rows):
    true, predicted, percent = np.array(rows).T
    counts, expected = (
        confusion("abcd", true, predicted),
        confusion_matrix(true, predicted, labels=range(4)),
    )
    assert counts.matrix == expected.tolist()
    assert sum(pair.images for pair in counts.pairs) == np.sum(true != predicted)
    assert all(expected["abcd".index(a), "abcd".index(b)] == n for a, b, n, _ in counts.pairs)
    confidence = (percent + 0.5) / 100
    accuracy, claimed = calibration_curve(
        true == predicted, confidence, n_bins=10, pos_label=True, strategy="uniform"
    )
    np.testing.assert_allclose(calibration(confidence, true == predicted)[:2], [claimed, accuracy])


def random_variables(network, size):
    rng = np.random.default_rng(0)

    def draw(path, leaf):
        lowest = -0.2 if path[-1].key == "kernel" else 0
        return rng.uniform(lowest, 0.3, leaf.shape).astype(np.float32)

    return jax.tree.map_with_path(draw, shapes_of(network, (size, size, 3))) | {"scaling": UNIT}


def test_under_average_pooling_grad_cam_is_the_class_activation_map():
    network = nets.build(recipe().model, 3)
    variables, image = random_variables(network, 16), np.uint8(np.arange(768).reshape(16, 16, 3))
    feature_map = network.apply(variables, image[None] / 255, train=False, method="features")[1][0]
    expected = np.maximum(feature_map @ variables["params"]["head"]["kernel"][:, 2], 0) / 16
    assert expected.std() > 0
    np.testing.assert_allclose(evidence(network, variables, 2, image), expected, rtol=1e-4)


@pytest.mark.parametrize("name", nets.BACKBONES)
def test_every_network_can_be_perturbed_at_its_last_map(name):
    network = nets.build({"name": name}, 3)
    variables, x = shapes_of(network, (64, 64, 3)), jax.ShapeDtypeStruct((1, 64, 64, 3), np.float32)

    def feature_map(variables, x, change):
        perturbed = variables | {"perturbations": {"backbone": {"feature_map": change}}}
        return network.apply(perturbed, x, train=False, method="features").feature_map

    assert len(jax.eval_shape(feature_map, variables, x, np.zeros((5, 1, 1, 1), np.float32))) == 5


def test_predict_draws_a_heat_map_for_each_image(trained, photos, tmp_path):
    paths = sorted(photos.glob("val/*/0.png"))
    assert cli("predict", "--workdir", trained, "--heatmaps", tmp_path / "maps", *paths) == 0
    drawn = [Image.open(path) for path in sorted((tmp_path / "maps").iterdir())]
    np.testing.assert_array_equal(drawn, rootleaf.load(trained).heat_maps(paths))
    assert len(drawn) == 3
