"""Nie's ResNet-110. The paper reports 93.39% on CIFAR-10."""

from ml_collections import ConfigDict

from rootleaf.configs import resnet20


def get_config() -> ConfigDict:
    config = resnet20.get_config()
    config.model.depth = 110
    return config
