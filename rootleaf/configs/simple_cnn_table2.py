"""Aamir et al. (2019), Table 2: a wider network than its prose and Table 1 describe."""

from ml_collections import ConfigDict

from rootleaf.configs import simple_cnn


def get_config() -> ConfigDict:
    config = simple_cnn.get_config()
    config.model.dense_widths = (1024, 512)
    # Ours: the table gives no rates, and the results section names only 0.2.
    config.model.conv_dropout = (0.0, 0.0, 0.2)
    config.model.pool_dropout = (0.0, 0.0, 0.2)
    config.model.dense_dropout = 0.2
    return config
