"""A pretrained backbone under a new head, for your own photos. All ours."""

from ml_collections import ConfigDict

from rootleaf.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.data_hint = "It takes a folder with one sub-folder for each class, or a CSV manifest."
    config.weights = "timm/resnet18.a1_in1k"
    config.epochs = 20
    config.augment.flip = True  # a frozen backbone sees each image once, unaugmented
    config.augment.shift = 0.1
    config.augment.zoom = 0.15
    config.optimizer.backbone_rate_factor = 0.1
    config.schedule.kind = "cosine"
    config.schedule.warmup_epochs = 1.0
    return config
