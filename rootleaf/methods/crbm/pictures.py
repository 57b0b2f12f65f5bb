"""A picture of a layer's filters."""

import math

import numpy as np
from PIL import Image

_CELL_PIXELS = 56
_GAP_PIXELS = 4
_MOST_FILTERS = 256


def draw_filters(kernel: np.ndarray) -> Image.Image:
    """Tile an HWIO kernel's filters, strongest first, each at full contrast with grey for zero.

    A filter with other than three channels shows its strongest one.
    """
    filters = np.moveaxis(np.asarray(kernel, np.float32), -1, 0)
    filters = filters[np.argsort(-np.square(filters).sum((1, 2, 3)))][:_MOST_FILTERS]
    columns = min(len(filters), max(16, math.isqrt(len(filters))))
    pitch = _CELL_PIXELS + _GAP_PIXELS
    size = columns * pitch - _GAP_PIXELS, -(-len(filters) // columns) * pitch - _GAP_PIXELS
    sheet = Image.new("RGB", size, "white")
    for i, values in enumerate(filters):
        if values.shape[-1] != 3:
            values = values[..., np.square(values).sum((0, 1)).argmax()]
        pixels = np.rint(127.5 + 127.5 * values / (np.abs(values).max() or 1)).astype(np.uint8)
        cell = Image.fromarray(pixels).resize((_CELL_PIXELS,) * 2, Image.Resampling.NEAREST)
        sheet.paste(cell, (i % columns * pitch, i // columns * pitch))
    return sheet
