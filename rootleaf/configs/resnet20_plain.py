"""Nie's ResNet-20 without BatchNorm and dropout. The paper reports 74.6% on CIFAR-10."""

from ml_collections import ConfigDict

from rootleaf.configs import resnet20


def get_config() -> ConfigDict:
    config = resnet20.get_config()
    # Ours: the paper gives no recipe for this run, so nothing else changes.
    config.model.batch_norm = False
    config.model.dropout = 0.0
    return config
