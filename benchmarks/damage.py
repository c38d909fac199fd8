"""Degradations of a whole 250-pixel image. They share no code with those that `embed` applies.

Each takes a PIL image and a NumPy generator, and returns a PIL image.
"""

from io import BytesIO

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter
from scipy import ndimage


def _convert_to_image(pixels):
    return Image.fromarray(np.clip(pixels, 0, 255).astype(np.uint8))


def _compress_image(image, format, **options):
    image.save(file := BytesIO(), format, **options)
    return Image.open(file).convert("RGB")


def _draw_ellipses(image, boxes, fill):
    draw = ImageDraw.Draw(image := image.copy(), "RGBA")
    for box in boxes:
        draw.ellipse(box, fill=fill)
    return image


def make_blur(radius):
    return lambda image, rng: image.filter(ImageFilter.GaussianBlur(radius))


def make_downscaling(side):
    return lambda image, rng: image.resize((side, side))


def _apply_zoom_blur(image, rng):
    boxes = [(margin, margin, 250 - margin, 250 - margin) for margin in range(0, 48, 4)]
    return _convert_to_image(np.mean([image.resize(image.size, box=box) for box in boxes], axis=0))


def _shift_rows(image, rng):
    bands = np.array_split(np.asarray(image), 40)
    return _convert_to_image(np.vstack([np.roll(band, rng.integers(-9, 10), 1) for band in bands]))


# Genuine pairs of these should still be accepted.
MILD_DEGRADATIONS = {
    "clean": lambda image, rng: image,
    "blur 2": make_blur(2),
    "dark": lambda image, rng: ImageEnhance.Brightness(image).enhance(0.25),
}
# Types that the degraded copies of a calibration set include.
SEEN_DEGRADATIONS = {
    "blur 5": make_blur(5),
    "blur 7": make_blur(7),
    "dark and noisy": lambda image, rng: _convert_to_image(rng.normal(np.asarray(image) * 0.2, 10)),
    "masked": lambda image, rng: _draw_ellipses(image, [(78, 128, 172, 200)], (170, 205, 235)),
    "42 pixels wide": make_downscaling(42),
    "motion blur": lambda image, rng: _convert_to_image(
        ndimage.uniform_filter1d(np.asarray(image), 21, 1)
    ),
    "JPEG quality 3": lambda image, rng: _compress_image(image, "JPEG", quality=3),
    "overexposed": lambda image, rng: ImageEnhance.Brightness(image).enhance(3),
    "dark glasses": lambda image, rng: _draw_ellipses(
        image, [(84, 98, 124, 130), (126, 98, 166, 130)], (10, 10, 10)
    ),
}
# Types that they do not include.
UNSEEN_DEGRADATIONS = {
    "dithered": lambda image, rng: image.resize((125, 125)).convert("1"),
    "JPEG 2000 at 400 to 1": lambda image, rng: _compress_image(
        image, "JPEG2000", quality_layers=[400]
    ),
    "zoom blur": _apply_zoom_blur,
    "double exposure": lambda image, rng: _convert_to_image(
        (np.asarray(image, float) + np.roll(image, (9, 14), (0, 1))) / 2
    ),
    "torn rows": _shift_rows,
    "raindrops": lambda image, rng: _draw_ellipses(
        image,
        [(*corner, *corner + 9) for corner in rng.uniform(0, 250, (250, 2))],
        (255, 255, 255, 170),
    ),
}
DEGRADATIONS = MILD_DEGRADATIONS | SEEN_DEGRADATIONS | UNSEEN_DEGRADATIONS
