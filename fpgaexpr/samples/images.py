"""Samples as a folder of images."""

from __future__ import annotations

import math
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..errors import Error, Notice
from ..ir import Array, Shape
from ..progress import step

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMATS = {"AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "PNG", "PPM", "TGA", "TIFF", "WEBP"}
_UNREADABLE = {".heic", ".heif", ".jxl"}  # photographs, which must not be passed over in silence
_FLOAT64_ELEMENTS = 1 << 25  # more pixels than this are held as float32
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # Pillow's mode for each number of channels


def read_images(folder: Path, shape: Shape, pixel_range: tuple[float, float] | None) -> Array:
    """Return every image in or below a folder as a sample of this shape, in natural order.

    Black and white become the two ends of `pixel_range`, which is 0 to 1 by default.
    """
    paths = find_images(folder)
    if not paths:
        raise Error(f"{folder} holds no images", help="name a folder of images, or a sample file")
    black, white = pixel_range or (0, 1)
    is_large = len(paths) * math.prod(shape) > _FLOAT64_ELEMENTS
    pixels = np.empty((len(paths), *shape), np.float32 if is_large else np.float64)
    with step(f"Reading {len(paths):,} images"):
        for index, path in enumerate(paths):
            pixels[index] = black + (white - black) * _read_image(path, shape)
    if pixel_range is None:
        remark = "pixels are read as 0 to 1; --pixel-range LO HI gives another scale"
        warnings.warn(remark, Notice, stacklevel=2)
    return pixels


def find_images(folder: Path) -> list[Path]:
    from PIL import Image

    suffixes = {end for end, kind in Image.registered_extensions().items() if kind in _FORMATS}
    return find_files(folder, suffixes | _UNREADABLE)


def find_files(folder: Path, suffixes: set[str]) -> list[Path]:
    """Return the visible files with these suffixes in or below a folder, in natural order."""
    paths = [
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in suffixes
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    return sorted(paths, key=_natural_key)


def _natural_key(path: Path) -> list[str]:
    """Return a sort key that orders the numbers in a path by value, so 2 comes before 10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]


def _read_image(path: Path, shape: Shape) -> Array:
    """Return an image's pixels from 0 to 1, with the channels and layout that fit `shape`."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with Image.open(path) as opened:
            if opened.width * opened.height > math.prod(shape):  # known without decoding it
                raise _size_error(path, opened, shape)
            image = ImageOps.exif_transpose(opened)
            for channels in _MODES:
                if (axes := _axis_order(image, channels, shape)) is not None:
                    if channels < 4:
                        _require_opaque(path, image)
                    return _pixels(image, channels).transpose(axes).reshape(shape)
            raise _size_error(path, image, shape)
    except UnidentifiedImageError:
        raise Error(f"{path} is damaged, or in a format that cannot be read", "use PNG") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise Error(f"{path} is damaged: {error}") from None


def _require_opaque(path: Path, image: Image) -> None:
    """Refuse transparent pixels, whose colour depends on a background that no file gives."""
    if image.has_transparency_data and np.asarray(image.convert("RGBA"))[..., 3].min() < 255:
        raise Error(
            f"{path} has transparent pixels, and the model takes no alpha channel",
            help="put the images on the background that they had in training",
        )


def _axis_order(image: Image, channels: int, shape: Shape) -> tuple[int, int, int] | None:
    """Return the order of (height, width, channel) that gives `shape`, or None if none does.

    Channels may come first or last. A flat input takes grey pixels.
    """
    sizes, wanted = (image.height, image.width, channels), [n for n in shape if n > 1]
    if channels == 1 and wanted == [image.height * image.width]:
        return (0, 1, 2)
    orders = ((2, 0, 1), (0, 1, 2))
    return next((o for o in orders if [sizes[d] for d in o if sizes[d] > 1] == wanted), None)


def _pixels(image: Image, channels: int) -> Array:
    """Return an image as `(height, width, channels)`, scaled from 0 to 1."""
    if image.mode == "F":
        raise ValueError("its pixels are floats, which have no fixed white")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip
        return np.repeat(np.asarray(image)[..., None] / 65535, channels, axis=2)
    return np.atleast_3d(np.asarray(image.convert(_MODES[channels])) / 255)


def _size_error(path: Path, image: Image, shape: Shape) -> Error:
    """Return the error for an image whose size does not fit the model's input."""
    return Error(
        f"{path} is {image.width} wide and {image.height} high, and the model takes {shape}",
        help="resize the images in the way that you did for training",
    )
