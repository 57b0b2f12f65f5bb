"""Nguyen and Huynh's VGG-16 with shortcuts on flowers. The paper gives curves only."""

from ml_collections import ConfigDict

from rootleaf.configs import resvgg16


def get_config() -> ConfigDict:
    config = resvgg16.get_config()
    config.data = "tfds:tf_flowers"
    config.data_hint = ""
    config.split.paper_classes = ("daisy", "dandelion", "roses", "sunflowers", "tulips")
    config.split.paper_sizes = (2_934, 364, 372)
    return config
