"""Nie's ResNet-56. The paper reports 91.3% on CIFAR-10."""

from ml_collections import ConfigDict

from rootleaf.configs import resnet20


def get_config() -> ConfigDict:
    config = resnet20.get_config()
    config.model.depth = 56
    return config
