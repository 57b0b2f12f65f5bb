"""Print the images per second of Keras's `fit`: peer_keras.py RECIPE STEPS

It runs on JAX, its fastest CPU backend. It is spared augmentation, L2, max-norm and the biases
before BatchNorm, all of which ours pays for.
"""

import os
import sys
import time

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np
from keras import layers


def simple_cnn_table2(x):
    for width in 32, 64, 128:
        x = layers.Conv2D(width, 3, padding="same", activation="relu")(x)
        x = layers.MaxPooling2D(2)(x)
    x = layers.Flatten()(x)
    for width in 1024, 512:
        x = layers.Dense(width, activation="relu")(layers.Dropout(0.2)(x))
    return layers.Dropout(0.2)(x)


def resnet20(x):
    def conv(x, width, size=3, stride=1):
        return layers.Conv2D(width, size, stride, padding="same", use_bias=False)(x)

    def norm(x):
        return layers.BatchNormalization()(x)

    x = keras.ops.relu(norm(conv(x, 16)))
    for block in range(9):
        width, stride = 16 << block // 3, 2 if block in (3, 6) else 1
        y = norm(conv(keras.ops.relu(norm(conv(x, width, 3, stride))), width))
        x = keras.ops.relu(y + (conv(x, width, 1, stride) if stride == 2 else x))
    return layers.Dropout(0.3)(layers.GlobalAveragePooling2D()(x))


body = {"simple_cnn_table2": simple_cnn_table2, "resnet20": resnet20}[sys.argv[1]]
count = 32 * int(sys.argv[2])
pixels = keras.Input((32, 32, 3))
model = keras.Model(pixels, layers.Dense(10)(body(pixels)))
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
images = np.random.default_rng(0).random((count, 32, 32, 3), np.float32)
labels = np.arange(count, dtype=np.int32) % 10
model.fit(images[:640], labels[:640], batch_size=32, verbose=0)
start = time.perf_counter()
model.fit(images, labels, batch_size=32, verbose=0)
print(count / (time.perf_counter() - start))
