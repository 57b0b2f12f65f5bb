"""Nie's ResNet-20. The paper reports 90.1% on CIFAR-10."""

from ml_collections import ConfigDict

from rootleaf.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.data = "tfds:cifar10"
    config.image_size = 32
    config.epochs = 200
    config.model = ConfigDict(
        {"name": "cifar_resnet", "depth": 20, "width": 16, "batch_norm": True, "dropout": 0.3}
    )
    config.augment.flip = True
    config.augment.shift = 0.1
    config.schedule.kind = "steps"
    config.schedule.step_fractions = (0.4, 0.6, 0.8, 0.9)  # epochs 80, 120, 160 and 180
    config.schedule.step_factors = (0.1, 0.01, 1e-3, 5e-4)  # corrected: the paper repeats 0.01
    # Ours: from Keras's CIFAR example, which the paper's recipe otherwise matches.
    config.preprocess.scaling = "pixel_mean"
    config.optimizer.l2 = 1e-4
    return config
