"""Fixed images to try a model on, as float32 `[B, 3, H, W]` in 0..255."""

from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from .crops import resize
from .decoding import image_pixels, open_photo

# Soft ellipses: centre x and y, radius x and y, and colour. Saved fingerprints depend on them.
_DRAWING = (
    (0.50, 0.40, 0.46, 0.52, (60, 40, 30)),  # hair
    (0.50, 0.58, 0.37, 0.46, (190, 140, 110)),  # skin
    (0.33, 0.38, 0.10, 0.02, (70, 45, 35)),  # brows
    (0.67, 0.37, 0.10, 0.02, (70, 45, 35)),
    (0.34, 0.46, 0.07, 0.03, (235, 230, 225)),  # eyes
    (0.66, 0.46, 0.07, 0.03, (235, 230, 225)),
    (0.34, 0.46, 0.03, 0.03, (40, 30, 30)),
    (0.66, 0.46, 0.03, 0.03, (40, 30, 30)),
    (0.50, 0.67, 0.08, 0.03, (130, 85, 70)),  # nose
    (0.50, 0.82, 0.14, 0.04, (150, 65, 70)),  # mouth
)


def drawn_face(shape: tuple[int, int]) -> Tensor:
    """A synthetic face. A face model is steadier on it than on noise, which it never saw."""
    y, x = (torch.linspace(0, 1, side, dtype=torch.float64) for side in shape)
    y = y[:, None]
    image = torch.stack([90 + 60 * x + 0 * y, 120 + 40 * y + 0 * x, 170 - 50 * x * y])
    for centre_x, centre_y, radius_x, radius_y, colour in _DRAWING:
        distance = torch.hypot((x - centre_x) / radius_x, (y - centre_y) / radius_y)
        cover = torch.sigmoid((1 - distance) * min(radius_x, radius_y) * 150)
        image = image.lerp(image.new_tensor(colour).view(3, 1, 1), cover)
    return image[None].float()


def real_faces(shape: tuple[int, int]) -> Tensor | None:
    """Three takes of the public-domain portrait that matplotlib ships, if it is installed."""
    spec = find_spec("matplotlib")
    if spec is None or spec.origin is None:
        return None
    path = Path(spec.origin).parent / "mpl-data" / "sample_data" / "grace_hopper.jpg"
    if not path.is_file():
        return None
    with open_photo(path) as image:
        face = image_pixels(image)[:, 100:335, 150:375]
    sharp, blurred = resize(face, shape), resize(resize(face, (32, 32)), shape)
    return torch.stack([sharp.float(), sharp.flip(2) * 0.4, blurred.float()])
