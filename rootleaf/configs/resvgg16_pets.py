"""Nguyen and Huynh's VGG-16 with shortcuts on dogs and cats. The paper gives curves only."""

from ml_collections import ConfigDict

from rootleaf.configs import resvgg16


def get_config() -> ConfigDict:
    config = resvgg16.get_config()
    config.data = "tfds:cats_vs_dogs"
    config.data_hint = ""
    config.label_pattern = r"^(cat|dog)\.\d+\."  # Kaggle's edition, which has no class folders
    config.split.paper_classes = ("cat", "dog")
    config.split.paper_sizes = (19_644, 2_463, 2_891)
    return config
