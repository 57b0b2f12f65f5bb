"""Aamir's Table 1 network, with a recipe of ours that scores higher in less time."""

from ml_collections import ConfigDict

from rootleaf.configs import simple_cnn


def get_config() -> ConfigDict:
    config = simple_cnn.get_config()
    config.epochs = 10
    config.batch_size = 500
    config.model.update(pool_dropout=(0.0, 0.0, 0.0), dense_dropout=0.2)
    config.preprocess.scaling = "standard"
    config.augment.update(alternate_flips=True, shift_pixels=2)
    config.label_smoothing = 0.1
    config.optimizer.update(name="muon", learning_rate=0.12, momentum=0.6, max_norm=0.0)
    config.optimizer.muon.update(bias_rate_factor=0.2, head_rate_factor=0.2)
    config.schedule.update(kind="linear", warmup_epochs=0.5)
    return config
