"""Nie's ResNet-164. The paper reports 94.2% on CIFAR-10."""

from ml_collections import ConfigDict

from rootleaf.configs import resnet20


def get_config() -> ConfigDict:
    config = resnet20.get_config()
    config.model.depth = 164  # ours: 27 basic blocks a stage, the only block the paper shows
    return config
