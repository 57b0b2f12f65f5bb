"""The small CNN on scikit-learn's handwritten digits, with no download. All ours."""

from ml_collections import ConfigDict

from rootleaf.configs import simple_cnn


def get_config() -> ConfigDict:
    config = simple_cnn.get_config()
    config.data = "sklearn:digits"
    config.image_size = 16
    config.epochs = 20
    config.model.dense_widths = (128,)
    config.model.dense_dropout = 0.2
    config.augment.shift = 0.06
    config.optimizer.learning_rate = 3e-3
    config.schedule.kind = "cosine"
    config.schedule.warmup_epochs = 1.0
    return config
