"""Synthetic degradations of face crops. A fit on one type generalizes little to the others.

Each degradation takes a PIL image, a strength from 0 (mild) to 1 (severe) and a random generator.
"""

from collections.abc import Callable
from io import BytesIO
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from PIL import ImageDraw, ImageEnhance, ImageFilter, ImageOps
from PIL.Image import Image, Resampling, Transform, blend, fromarray, new
from PIL.Image import open as open_image

SECOND_DEGRADATION_PROBABILITY = 0.3
MAX_MISALIGNMENT = 0.15  # detectors locate a degraded face less accurately


class Degradation(NamedTuple):
    """A degradation type. `weight` is its relative frequency among the copies."""

    name: str
    apply: Callable[[Image, float, Generator], Image]
    weight: int = 1


class DegradedCrop(NamedTuple):
    """The uint8 `pixels` `[H, W, 3]` of a copy, its index in `DEGRADATIONS`, and its strength."""

    pixels: np.ndarray
    type_id: int
    strength: float


def degrade_crop(crop: np.ndarray, copy_index: int) -> DegradedCrop:
    """Return a degraded copy of the uint8 `crop` `[H, W, 3]`, determined by `copy_index`.

    Consecutive indices cycle through the types, in a new random order in each cycle. The
    strengths of successive cycles are a low-discrepancy sequence, so few copies cover the range.
    """
    cycle, position = divmod(copy_index, len(_WEIGHTED_TYPE_IDS))
    slot = np.random.default_rng([0, cycle]).permutation(len(_WEIGHTED_TYPE_IDS))[position]
    type_id = int(_WEIGHTED_TYPE_IDS[slot])
    strength = float((cycle * _GOLDEN_RATIO + slot * np.sqrt(2)) % 1)
    rng = np.random.default_rng([1, copy_index])
    image = _misalign_crop(fromarray(crop), MAX_MISALIGNMENT * rng.random(), rng)
    image = DEGRADATIONS[type_id].apply(image, strength, rng)
    if rng.random() < SECOND_DEGRADATION_PROBABILITY:
        image = DEGRADATIONS[rng.choice(_WEIGHTED_TYPE_IDS)].apply(image, rng.random() / 2, rng)
    return DegradedCrop(np.asarray(image), type_id, strength)


def _convert_to_image(pixels: np.ndarray) -> Image:
    return fromarray(pixels.clip(0, 255).round().astype(np.uint8))


def _sample_color(rng: Generator) -> tuple[int, ...]:
    """Return a random RGB color; half of them are grays."""
    color = rng.integers(-80, 336, rng.choice([1, 3])).clip(0, 255)
    return tuple(np.resize(color, 3).tolist())


def _resize_to_width(image: Image, width: float) -> Image:
    return image.resize((round(width), max(1, round(width * image.height / image.width))))


def _interpolate_log(mild: float, severe: float, strength: float) -> float:
    return float(mild * (severe / mild) ** strength)


def _apply_blur(image: Image, strength: float, rng: Generator) -> Image:
    blur = ImageFilter.GaussianBlur if rng.random() < 0.7 else ImageFilter.BoxBlur
    return image.filter(blur(image.width * (0.011 + 0.08 * strength)))


def _reduce_resolution(image: Image, strength: float, rng: Generator) -> Image:
    resampling = [Resampling.NEAREST, Resampling.BILINEAR, Resampling.BICUBIC][rng.integers(3)]
    return _resize_to_width(image, _interpolate_log(40, 8, strength)).resize(image.size, resampling)


def _apply_motion_blur(image: Image, strength: float, rng: Generator) -> Image:
    path = image.width * (0.06 + 0.3 * strength) * np.exp(1j * rng.normal(0, 0.8))
    pixels = np.asarray(image)
    y, x = np.arange(image.height), np.arange(image.width)
    steps = np.round(np.linspace(-0.5, 0.5, 16) * path)
    total = np.zeros(pixels.shape, np.uint16)
    for step in steps:
        shifted = pixels.take(y + int(step.imag), 0, mode="clip")
        total += shifted.take(x + int(step.real), 1, mode="clip")
    return _convert_to_image(total / len(steps))


def _apply_compression(image: Image, strength: float, rng: Generator) -> Image:
    format, width = ("JPEG", rng.uniform(48, 144)) if rng.random() < 0.85 else ("WEBP", 40)
    quality = round(_interpolate_log(14, 1, strength))
    _resize_to_width(image, width).save(file := BytesIO(), format, quality=quality)
    return open_image(file).resize(image.size, Resampling.BILINEAR)


def _add_gaussian_noise(image: Image, strength: float, rng: Generator) -> Image:
    noise_size = np.array(image.size) // rng.choice([1, 1.3, 2, 3])
    noise = rng.normal(128, 10 + 65 * strength, (*noise_size.astype(int)[::-1], rng.choice([1, 3])))
    layer = _convert_to_image(noise.repeat(3 // noise.shape[2], 2)).resize(
        image.size, Resampling.BILINEAR
    )
    return _convert_to_image(np.asarray(image) + 1.3 * (np.asarray(layer, np.float32) - 128))


def _add_impulse_noise(image: Image, strength: float, rng: Generator) -> Image:
    draws = rng.random((image.height, image.width, 1))
    fraction = 0.03 + 0.35 * strength
    impulses = 255 * (draws < fraction / 2)
    return _convert_to_image(np.where(draws < fraction, impulses, np.asarray(image)))


def _reduce_exposure(image: Image, strength: float, rng: Generator) -> Image:
    pixels = np.asarray(image) * _interpolate_log(0.4, 0.04, strength)
    return _convert_to_image(rng.normal(pixels, rng.choice([0, 3, 6, 10, 16])))


def _increase_exposure(image: Image, strength: float, rng: Generator) -> Image:
    return ImageEnhance.Brightness(image).enhance(1.6 + 4 * strength)


def _reduce_contrast(image: Image, strength: float, rng: Generator) -> Image:
    return blend(image, new("RGB", image.size, _sample_color(rng)), 0.6 + 0.38 * strength)


def _reduce_bit_depth(image: Image, strength: float, rng: Generator) -> Image:
    image = image.convert("L").convert("RGB") if rng.random() < 0.5 else image
    return _convert_to_image(
        np.asarray(ImageOps.posterize(image, 1 + (strength < 0.3))) * (1 + rng.random())
    )


def _distort_colors(image: Image, strength: float, rng: Generator) -> Image:
    if rng.random() < 0.5:
        return ImageOps.solarize(image, int(max(0, 200 - 300 * strength)))
    return _convert_to_image(np.asarray(image)[..., rng.permutation(3)] * rng.uniform(0, 2, 3))


def _apply_edge_filter(image: Image, strength: float, rng: Generator) -> Image:
    sharpened = ImageFilter.UnsharpMask(3, round(400 + 800 * strength))
    filters = (ImageFilter.CONTOUR(), ImageFilter.FIND_EDGES(), ImageFilter.EMBOSS(), sharpened)
    return image.filter(filters[rng.integers(len(filters))])


def _apply_rank_filter(image: Image, strength: float, rng: Generator) -> Image:
    size = 3 + 2 * round(2 * strength)
    rank = rng.choice([0, size**2 // 2, size**2 // 2, size**2 - 1])
    return (
        _resize_to_width(image, 48)
        .filter(ImageFilter.RankFilter(size, int(rank)))
        .resize(image.size)
    )


def _draw_occluder(image: Image, box: np.ndarray, rng: Generator) -> Image:
    """Draw a rectangle of a random color; `box` is in fractions of the image size."""
    draw = ImageDraw.Draw(image := image.copy())
    corners = (box * np.tile(image.size, 2)).tolist()
    draw.rounded_rectangle(corners, int(rng.choice([0, image.width // 5])), _sample_color(rng))
    return image


def _occlude_mouth(image: Image, strength: float, rng: Generator) -> Image:
    side = rng.uniform(-0.1, 0.15)
    return _draw_occluder(image, np.array([side, 0.66 - 0.18 * strength, 1 - side, 1.1]), rng)


def _occlude_eyes(image: Image, strength: float, rng: Generator) -> Image:
    side, top = rng.uniform(-0.1, 0.15), rng.choice([-0.1, 0.25, 0.33])
    return _draw_occluder(image, np.array([side, top, 1 - side, 0.5 + 0.12 * strength]), rng)


def _draw_sunglasses(image: Image, strength: float, rng: Generator) -> Image:
    draw, shade = ImageDraw.Draw(image := image.copy()), (int(rng.integers(40)),) * 3
    height, offset = rng.uniform(0.38, 0.48), rng.uniform(0.16, 0.22)
    half_size = np.array([0.14, 0.1]) + 0.07 * strength
    for center in np.array([[0.5 - offset, height], [0.5 + offset, height]]):
        draw.ellipse(
            (np.stack([center - half_size, center + half_size]) * image.size).ravel().tolist(),
            shade,
        )
    return image


def _occlude_region(image: Image, strength: float, rng: Generator) -> Image:
    center, half_size = rng.uniform(0.2, 0.8, 2), rng.uniform(0.15, 0.35, 2) + 0.2 * strength
    return _draw_occluder(image, np.concatenate([center - half_size, center + half_size]), rng)


def _draw_stripes(image: Image, strength: float, rng: Generator) -> Image:
    y, x = np.mgrid[: image.height, : image.width] / image.width
    angle = rng.choice([0, np.pi / 2, rng.uniform(0, np.pi)])
    wave = np.sin((x * np.sin(angle) + y * np.cos(angle)) * rng.uniform(40, 220))
    return _convert_to_image(
        np.where(wave[..., None] > 0.7 - strength, _sample_color(rng), np.asarray(image))
    )


def _add_moire(image: Image, strength: float, rng: Generator) -> Image:
    """Simulate a photo of a screen: curved interference bands, color fringes and a tint."""
    y, x = np.mgrid[: image.height, : image.width].astype(np.float32)[..., None] / image.width - 0.5
    gain = np.ones(3, np.float32)
    angle = rng.choice([0, np.pi / 2, rng.uniform(0, np.pi)]) + rng.normal(0, 0.2)
    frequency = _interpolate_log(4, 40, rng.random())  # cycles per image width
    # The subpixels of a screen are offset, so each channel's bands have their own phase.
    fringe = rng.choice([0, rng.uniform(0, 2 * np.pi / 3)]) * np.arange(3)
    for amplitude in (0.08 + 0.4 * strength) * np.array([1, rng.choice([0, rng.random()])]):
        across = x * np.cos(angle) + y * np.sin(angle)
        along = y * np.cos(angle) - x * np.sin(angle)
        position = across + rng.normal(0, 0.15) * along**2 + rng.normal(0, 0.1) * across**2
        phase = 2 * np.pi * (frequency * position + rng.random()) + fringe
        gain = gain * (1 + amplitude * np.sin(phase.astype(np.float32)))
        angle += np.pi / 2 + rng.normal(0, 0.3)  # the other axis of the pixel grid
    defocused = image.filter(ImageFilter.GaussianBlur(image.width * rng.uniform(0, 0.012)))
    black_level, tint = rng.uniform(0, 40), rng.uniform(0.75, 1.05, 3)
    return _convert_to_image((black_level + np.asarray(defocused) * tint) * gain)


def _apply_elastic_warp(image: Image, strength: float, rng: Generator) -> Image:
    knots = rng.normal(0, 0.02 + 0.04 * strength, (2, *[rng.choice([6, 12, 60])] * 2))
    shifts = [
        image.width * np.asarray(fromarray(part.astype("f")).resize(image.size)) for part in knots
    ]
    y, x = (np.mgrid[: image.height, : image.width] + shifts).round().astype(int)
    return fromarray(np.asarray(image)[y.clip(0, image.height - 1), x.clip(0, image.width - 1)])


def _rotate_image(image: Image, strength: float, rng: Generator) -> Image:
    return image.rotate(rng.choice([90, 180, 180, 270]) + rng.normal(0, 10), Resampling.BILINEAR)


def _misalign_crop(image: Image, strength: float, rng: Generator) -> Image:
    step, center = np.exp(strength * rng.normal(0, 0.5, 2) @ [1, 1j]), complex(*image.size) / 2
    shift = center * (1 - step) + strength * image.width * rng.normal(0, 0.25, 2) @ [1, 1j]
    matrix = (step.real, -step.imag, shift.real, step.imag, step.real, shift.imag)
    # Symmetric padding avoids black corners, which would be an occlusion, at low strengths.
    pad = image.width // 8
    padded = fromarray(np.pad(np.asarray(image), ((pad, pad), (pad, pad), (0, 0)), "symmetric"))
    matrix = np.add(matrix, [0, 0, pad, 0, 0, pad]).tolist()
    return padded.transform(image.size, Transform.AFFINE, matrix, Resampling.BILINEAR)


# Embeddings files store the index as the type id: append new types, and never reorder.
DEGRADATIONS = (
    Degradation("blur", _apply_blur, weight=2),
    Degradation("low resolution", _reduce_resolution, weight=2),
    Degradation("motion blur", _apply_motion_blur, weight=2),
    Degradation("compression", _apply_compression, weight=2),
    Degradation("Gaussian noise", _add_gaussian_noise, weight=2),
    Degradation("underexposure", _reduce_exposure, weight=2),
    Degradation("mouth occlusion", _occlude_mouth, weight=2),
    Degradation("sunglasses", _draw_sunglasses, weight=2),
    Degradation("moire", _add_moire, weight=2),
    Degradation("impulse noise", _add_impulse_noise),
    Degradation("overexposure", _increase_exposure),
    Degradation("low contrast", _reduce_contrast),
    Degradation("posterization", _reduce_bit_depth),
    Degradation("color distortion", _distort_colors),
    Degradation("edge filter", _apply_edge_filter),
    Degradation("rank filter", _apply_rank_filter),
    Degradation("eye occlusion", _occlude_eyes),
    Degradation("random occlusion", _occlude_region),
    Degradation("stripes", _draw_stripes),
    Degradation("elastic warp", _apply_elastic_warp),
    Degradation("rotation", _rotate_image),
    Degradation("misalignment", _misalign_crop),
)
_WEIGHTED_TYPE_IDS = np.repeat(range(len(DEGRADATIONS)), [entry.weight for entry in DEGRADATIONS])
_GOLDEN_RATIO = (1 + np.sqrt(5)) / 2
