"""Aamir et al. (2019), Table 1. The paper reports 78.29% on CIFAR-10."""

from ml_collections import ConfigDict

from rootleaf.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.data = "tfds:cifar10"
    config.image_size = 32
    config.epochs = 50  # ours: the paper gives none
    config.model = ConfigDict(
        {
            "name": "simple_cnn",
            "widths": (32, 64, 128),
            "dense_widths": (512,),
            "conv_dropout": (0.0, 0.0, 0.0),
            "pool_dropout": (0.0, 0.2, 0.0),
            "dense_dropout": 0.5,
        }
    )
    config.optimizer.max_norm = 3.0  # the axis is ours: Keras's default
    return config
