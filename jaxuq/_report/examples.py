"""Some of a file's inputs, as a page shows them."""

import base64
import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from jaxuq._io.saved import Saved

_LONGEST_TEXT, _SIDE = 600, 96


class Example(NamedTuple):
    """A row's id or number, and any text and image that its file has."""

    name: str
    text: str | None
    image: str | None  # As a `data_url`


def data_url(png: io.BytesIO) -> str:
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def _thumbnail(pixels: np.ndarray) -> str:
    """Bytes and values from 0 to 1 keep their brightness. Others are stretched."""
    if pixels.dtype != np.uint8:
        x = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
        if x.min() < 0 or x.max() > 1:
            x = (x - x.min()) / (np.ptp(x) or 1)
        pixels = np.round(255 * x).astype(np.uint8)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.thumbnail((_SIDE, _SIDE))
    image.save(png := io.BytesIO(), "png")
    return data_url(png)


def of(saved: Saved, row: int) -> Example:
    text = None if saved.texts is None else str(saved.texts[row])
    if text and len(text) > _LONGEST_TEXT:
        text = f"{text[:_LONGEST_TEXT]}…"
    name = f"row {row}" if saved.ids is None else str(saved.ids[row])
    image = None if saved.images is None else _thumbnail(saved.images[row])
    return Example(name, text, image)
