"""A few seconds of a very small ResNet, for tests and for trying a set-up. All ours."""

from ml_collections import ConfigDict

from rootleaf.configs import resnet20


def get_config() -> ConfigDict:
    config = resnet20.get_config()
    config.data = "sklearn:digits"
    config.image_size = 8
    config.epochs = 3
    config.model.depth = 8
    config.model.width = 8
    config.model.dropout = 0.1
    config.optimizer.learning_rate = 1e-2
    config.schedule.kind = "constant"
    config.schedule.step_fractions = config.schedule.step_factors = ()
    return config
