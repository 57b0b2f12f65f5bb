"""Every field of a recipe, with its default. docs/recipes.md describes them."""

from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

PRETRAINED_IMAGE_SIZE = 192  # three quarters of the work of ImageNet's 224
RESIZING: dict[str, Any] = {"interpolation": "bilinear", "fit": "stretch", "crop_fraction": 1.0}


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    config.epochs = 1
    config.batch_size = 32  # over all devices
    # None: PRETRAINED_IMAGE_SIZE, or that of a run in `weights`.
    config.image_size = placeholder(int)
    config.max_steps = placeholder(int)  # stop early, leaving the schedule alone

    config.data = ""  # the source when there is no --data
    config.data_hint = ""  # where to get the data, if it cannot be downloaded
    config.levels = placeholder(int)  # 2 reads group/class folders; None: as the groups need
    config.groups = ""  # a class,group CSV, in place of any groups that the data has
    config.label_pattern = ""  # a regular expression whose group finds the label in a file's name
    config.image_folder = ""  # where a table's paths start, if not beside the table
    config.ignore = ""  # files and folders to leave out, as patterns with commas: *_mask.png,raw
    # Headers of a table's columns. An empty one is found by its usual names.
    config.columns = ConfigDict(dict.fromkeys(("path", "label", "split", "group", "subject"), ""))
    config.class_weights = "none"
    config.loss = ""  # your own, as MODULE:NAME; by default, cross-entropy
    config.label_smoothing = 0.0
    config.test_views = 1  # of each image, for the finished model: 2 mirrors it, and 6 shifts too
    config.ema_decay = 0.0  # if set, the model is a moving average of the weights
    config.keep = "last"  # or "best": the epoch with the best validation accuracy

    # A key of nets.BACKBONES, or your own as MODULE:NAME; and that module's fields.
    config.model = ConfigDict({"name": ""})
    config.weights = ""  # start from these, which then decide `model` and the input scaling
    config.freeze = "auto"  # train only the head on `weights`; auto does so on a CPU

    config.split = ConfigDict()
    config.split.validation_fraction = placeholder(float)  # None: 0.2 if nothing is held out
    config.split.paper_classes = ()  # on the data set with these classes...
    config.split.paper_sizes = ()  # ...use these training, validation and test sizes

    config.preprocess = ConfigDict()
    # None, for these three: as in a run that `weights` names, and otherwise as in RESIZING.
    config.preprocess.interpolation = placeholder(str)
    config.preprocess.fit = placeholder(str)  # "crop" keeps the shape, and cuts the long side
    config.preprocess.crop_fraction = placeholder(float)  # of a side, that the network sees
    config.preprocess.scaling = "unit"
    config.preprocess.value_range = ()  # black and white in 16-bit and float images

    config.augment = ConfigDict()
    config.augment.flip = False
    config.augment.alternate_flips = False  # mirror each image in every other epoch
    config.augment.shift = 0.0  # a fraction of the side
    config.augment.shift_pixels = 0  # whole pixels, with no blur, and reflected edges
    config.augment.zoom = 0.0
    config.augment.rotation_degrees = 0.0
    config.augment.shear_degrees = 0.0
    config.augment.colour = 0.0  # brightness, contrast and saturation each change by up to this
    config.augment.cutout = 0.0  # the side of a blank square: under 1 a fraction, or else pixels
    config.augment.mixup = 0.0  # the alpha of its Beta distribution
    config.augment.cutmix = 0.0  # likewise
    config.augment.extra = ""  # your own, as MODULE:NAME

    config.optimizer = ConfigDict()
    config.optimizer.name = "adam"  # "muon", any of Optax's, or your own as MODULE:NAME
    config.optimizer.learning_rate = 1e-3
    config.optimizer.momentum = placeholder(float)  # also Adam's first beta; None: 0.9, or Optax's
    config.optimizer.backbone_rate_factor = 1.0
    config.optimizer.weight_decay = placeholder(float)  # decoupled; None: the optimiser's own
    config.optimizer.l2 = 0.0  # as if the loss had l2 * sum(w**2), over convolution kernels
    config.optimizer.l2_dense = False  # and over dense kernels too
    config.optimizer.max_norm = 0.0  # bound on convolution kernels; 0 is none
    config.optimizer.max_norm_per_filter = False  # Keras's default is the first axis alone
    config.optimizer.muon = ConfigDict()  # for what Muon leaves to Nesterov: biases and the head
    config.optimizer.muon.bias_rate_factor = 1.0
    config.optimizer.muon.head_rate_factor = 1.0
    config.optimizer.muon.momentum = 0.85
    config.optimizer.muon.decay = 0.0  # times the learning rate, without those factors

    config.schedule = ConfigDict()
    config.schedule.kind = "constant"
    config.schedule.warmup_epochs = 0.0
    config.schedule.step_fractions = ()  # from each of these shares of the run on...
    config.schedule.step_epochs = ()  # ...or, in their place, from these epochs, counted from 0...
    config.schedule.step_factors = ()  # ...the rate is learning_rate times this

    config.hierarchy = ConfigDict()
    config.hierarchy.kind = "flat"  # or "leaves", with `model` as their root, or "shared"
    config.hierarchy.group_loss = 0.0  # the weight of a further loss for naming the wrong group
    config.hierarchy.root_outputs = 0  # a wider head than the groups need; its spares are masked
    config.hierarchy.leaf_outputs = 0

    config.leaves = ConfigDict()
    config.leaves.model = ConfigDict({"name": ""})  # with no name, the root's network
    config.leaves.epochs = placeholder(int)  # None: `epochs`
    config.leaves.from_scratch = 4  # how many; the others are warm-started...
    config.leaves.warm_start = "first_leaf"  # ...from this, or from the "root"
    config.leaves.learning_rate = placeholder(float)  # None: optimizer.learning_rate
    config.leaves.warm_learning_rate = placeholder(float)  # None: as the line above

    config.pretrain = ConfigDict()
    config.pretrain.targets = ""  # with commas: all, root, leaves, or leaves' numbers or groups
    config.pretrain.data = ""  # images that need no labels; by default, the training images
    config.pretrain.max_images = 50_000
    config.pretrain.layers = 2
    config.pretrain.epochs = 10
    config.pretrain.batch_size = 10
    config.pretrain.learning_rate = 0.1
    config.pretrain.momentum = (0.5, 0.9)  # before and from...
    config.pretrain.momentum_epoch = 5  # ...this epoch, counted from 0
    config.pretrain.sparsity = (0.02, 0.03)  # the wanted mean activation in each layer
    config.pretrain.sparsity_gain = 5.0
    config.pretrain.l2 = (0.01, 0.02)

    config.precision = "auto"
    config.reestimate_batch_norm = "auto"
    config.memory_limit_gb = placeholder(float)
    config.cache_limit_gb = 50.0  # a larger data set is decoded as it is read
    config.residence = "auto"
    config.log_every_steps = 100
    config.log_gradient_norms = False  # of each layer's kernel
    config.report = True  # write report.html
    config.checkpoint_every_seconds = 120.0
    return config
