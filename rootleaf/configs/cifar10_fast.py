"""94% on CIFAR-10 in 200 steps, by the techniques and values of Keller Jordan's airbench94_muon."""

from ml_collections import ConfigDict

from rootleaf.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.data = "tfds:cifar10"
    config.image_size = 32
    config.epochs = 8
    config.batch_size = 2000
    config.model = ConfigDict({"name": "fast_cnn", "widths": (64, 256, 256)})
    config.preprocess.scaling = "standard"
    config.augment.alternate_flips = True
    config.augment.shift_pixels = 2
    config.label_smoothing = 0.2
    config.optimizer.update(name="muon", learning_rate=0.24, momentum=0.6)
    # Its rates, for a mean loss and a head that is not divided by its width.
    config.optimizer.muon.update(bias_rate_factor=440.0, head_rate_factor=0.085, decay=1 / 60)
    config.schedule.kind = "linear"
    config.reestimate_batch_norm = "false"
    config.test_views = 6
    return config
