"""Katole's root and leaves for ImageNet10K. The paper gives no end-to-end figure."""

from ml_collections import ConfigDict

from rootleaf.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.data_hint = (
        "ImageNet10K is no longer distributed; the nearest is ImageNet-21K-P, from image-net.org. "
        "Group its classes with `rootleaf taxonomy`, and give the result as --config.groups."
    )
    config.hierarchy.kind = "leaves"
    config.image_size = 225
    config.epochs = 32
    network = {"width": 64, "dropout": 0.5, "pooling": "max"}
    config.model = ConfigDict({"name": "katole_root", "dense_widths": (4096, 2048), **network})
    config.optimizer.name = "sgd"
    # Ours: the paper's root has 0.001, but starts from ImageNet-1K weights that it did not publish.
    config.optimizer.learning_rate = 0.01

    leaf = {"name": "katole_leaf", "dense_widths": (2048, 2048), **network}
    config.leaves.model = ConfigDict(leaf)  # Table 2; pooling="stochastic" is Table 3
    config.leaves.epochs = 15
    config.leaves.from_scratch = 4
    config.leaves.learning_rate = 0.01
    config.leaves.warm_learning_rate = 0.001
    config.pretrain.targets = "4"

    # Ours: from libccv's ImageNet trainer, which the authors modified.
    config.batch_size = 64
    config.optimizer.l2, config.optimizer.l2_dense = 2.5e-4, True
    config.preprocess.fit, config.preprocess.crop_fraction = "crop", 225 / 257
    config.augment.flip, config.augment.colour = True, 0.2
    # Ours: standardised inputs, and half of each class held out, as Krizhevsky et al. did.
    config.preprocess.scaling = "standard"
    config.split.validation_fraction = 0.5
    return config
