"""One trunk under a group head and a head for each group. Not in Katole's paper: all ours."""

from ml_collections import ConfigDict

from rootleaf.configs import hierarchy_cifar100


def get_config() -> ConfigDict:
    config = hierarchy_cifar100.get_config()
    config.hierarchy.kind = "shared"
    config.hierarchy.group_loss = 0.5
    config.epochs = 16
    return config
