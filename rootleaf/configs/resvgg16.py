"""Nguyen and Huynh's VGG-16 with shortcuts. The paper reports 85.4% on Intel scenes."""

from ml_collections import ConfigDict

from rootleaf.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.data_hint = "Intel scenes are on Kaggle, as puneet6060/intel-image-classification."
    config.split.paper_classes = ("buildings", "forest", "glacier", "mountain", "sea", "street")
    config.split.paper_sizes = (14_034, 1_580, 1_420)
    config.image_size = 224
    config.epochs = 40
    config.batch_size = 16
    # Ours: the dense widths, which keep the network lighter than ResNet-50, as the paper says.
    config.model = ConfigDict(
        {"name": "vgg16", "shortcuts": True, "width": 64, "dense_widths": (256, 128)}
    )
    config.preprocess.interpolation = "nearest"  # ours: Keras's folder loader
    # Ours: the paper names these five, but not their strengths.
    config.augment.flip = True
    config.augment.shift = 0.2
    config.augment.zoom = 0.2
    config.augment.rotation_degrees = 40.0
    config.augment.shear_degrees = 0.2
    return config
