"""Labels from the channels of a picture."""

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.voxels.physics.phases import COLOUR


def from_colours(pixels: np.ndarray) -> np.ndarray:
    """One label for each grey or RGB pixel [..., channel], with or without alpha."""
    if pixels.shape[-1] in (2, 4):
        if pixels[..., -1].min() != pixels[..., -1].max():
            raise InputError("parts of it are transparent, which is no label; flatten it onto a background")
        pixels = pixels[..., :-1]
    grey = (pixels == pixels[..., :1]).all(-1)
    if grey.all():
        return pixels[..., 0]
    if pixels.dtype != np.uint8:
        raise InputError("its colours have more than 8 bits a channel; save it in grey or as 8-bit RGB")
    red, green, blue = np.moveaxis(pixels, -1, 0).astype(np.int32)
    return np.where(grey, red, COLOUR + (red << 16) + (green << 8) + blue)
