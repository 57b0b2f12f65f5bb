"""Handwritten digits, with the parts in mine.py: rootleaf train --config=examples/recipe.py"""

from ml_collections import ConfigDict

from rootleaf.configs import quickstart


def get_config():
    config = quickstart.get_config()
    config.update(image_size=8, epochs=10)
    config.model = ConfigDict({"name": "mine:Net", "width": 32})
    config.loss = "mine:focal_loss"
    config.augment.extra = "mine:noise"
    config.optimizer.update(name="adamw", learning_rate=0.01, weight_decay=0.05, max_norm=0.0)
    return config
