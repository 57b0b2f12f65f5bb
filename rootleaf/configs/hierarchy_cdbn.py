"""Katole's all-CDBN design: frozen CRBMs under a perceptron, as root and leaves. Sized by us."""

from ml_collections import ConfigDict

from rootleaf.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.data = "tfds:cifar100"
    config.hierarchy.kind = "leaves"
    config.image_size = 32
    config.epochs = 10
    config.batch_size = 64
    network = {"widths": (32, 64), "size": 5, "stride": 1, "dense_widths": (512,), "dropout": 0.5}
    config.model = ConfigDict({"name": "cdbn", **network})
    config.pretrain.targets = "all"
    config.pretrain.max_images = 10_000
    config.preprocess.scaling = "standard"
    config.augment.flip = True
    config.optimizer.name = "sgd"
    config.optimizer.learning_rate = 0.01
    config.schedule.kind = "cosine"
    return config
