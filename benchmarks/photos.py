"""Real photographs, prepared as ImageNet classifiers expect them."""

from pathlib import Path

import numpy as np
import skimage
from PIL import Image

_FILES = (
    *("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png"),
    *("camera.png", "coins.png", "clock_motion.png", "hubble_deep_field.jpg", "grass.png"),
)
_MEAN, _DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def crops(count: int, seed: int) -> np.ndarray:
    """Random squares of scikit-image's photographs, as `[count, 3, 224, 224]`."""
    random, images = np.random.default_rng(seed), []
    for at in range(count):
        photo = Image.open(Path(skimage.data_dir, _FILES[at % len(_FILES)])).convert("RGB")
        side = random.uniform(0.5, 1) * min(photo.size)
        left, top = (random.uniform(0, size - side) for size in photo.size)
        images.append(photo.resize((224, 224), box=(left, top, left + side, top + side)))
    pixels = (np.stack(images).astype(np.float32) / 255 - _MEAN) / _DEVIATION
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))
