"""A root and leaves that train in seconds, for tests and for trying a set-up. All ours."""

from ml_collections import ConfigDict

from rootleaf.configs import hierarchy_cifar100


def get_config() -> ConfigDict:
    config = hierarchy_cifar100.get_config()
    config.data, config.data_hint = "", "It takes a small folder of GROUP/CLASS/photo.jpg."
    config.split.validation_fraction = None
    config.image_size = 16
    config.epochs = 15
    config.batch_size = 32
    config.model.width = 8
    config.leaves.from_scratch = 1
    return config
