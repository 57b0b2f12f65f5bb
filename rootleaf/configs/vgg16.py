"""Our control for Nguyen and Huynh: their network and recipe without the shortcuts."""

from ml_collections import ConfigDict

from rootleaf.configs import resvgg16


def get_config() -> ConfigDict:
    config = resvgg16.get_config()
    config.model.shortcuts = False
    return config
