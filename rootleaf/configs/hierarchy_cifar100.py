"""Katole's root and leaves, each a small ResNet, on CIFAR-100's 20 groups. The values are ours."""

from ml_collections import ConfigDict

from rootleaf.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.data = "tfds:cifar100"
    config.split.validation_fraction = 0.04
    config.hierarchy.kind = "leaves"
    config.image_size = 32
    config.epochs = 8  # for the root and again for each leaf, so every image is seen 16 times
    config.batch_size = 64
    config.model = ConfigDict(
        {"name": "cifar_resnet", "depth": 8, "width": 32, "batch_norm": True, "dropout": 0.0}
    )
    config.preprocess.scaling = "imagenet"
    config.augment.flip = True
    config.augment.shift = 0.1
    config.optimizer.name = "sgd"
    config.optimizer.learning_rate = 0.1
    config.optimizer.l2 = 2.5e-4
    config.schedule.kind = "cosine"
    config.schedule.warmup_epochs = 0.5
    config.leaves.warm_learning_rate = 0.05
    return config
