"""CIFAR-10 in ten minutes on two cores: `cifar10_fast`, narrower and in smaller steps. Ours."""

from ml_collections import ConfigDict

from rootleaf.configs import cifar10_fast


def get_config() -> ConfigDict:
    config = cifar10_fast.get_config()
    config.model.widths = (48, 128, 256)
    config.epochs = 6
    config.batch_size = 500
    config.optimizer.learning_rate = 0.16
    return config
