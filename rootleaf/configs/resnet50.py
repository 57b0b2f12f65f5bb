"""Nguyen and Huynh's comparator. The paper reports 75.9% on Intel scenes."""

from ml_collections import ConfigDict

from rootleaf.configs import resvgg16


def get_config() -> ConfigDict:
    config = resvgg16.get_config()
    # Ours: Keras's stock form, from scratch.
    config.model = ConfigDict(
        {
            "name": "resnet",
            "depth": 50,
            "use_bias": True,
            "stride_first": True,
            "norm_epsilon": 1.001e-5,
        }
    )
    return config
