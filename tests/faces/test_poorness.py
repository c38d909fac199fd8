"""`Faces.poorness`: its response to degradations, and its independence of demographics."""

import numpy as np
import polars as pl
import pytest
import torch
from PIL import Image, ImageFilter

from benchmarks.damage import DEGRADATIONS
from faircal_torch import embed
from faircal_torch.core.faces import POOR
from faircal_torch.faces.cutting import cut_faces


def measure_images(backbone, images):
    pixels = [torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1) for image in images]
    return cut_faces(backbone, pixels, detect=True).fields["poorness"].numpy()


def test_poorness_of_blank_and_broken_images(tiny, device):
    images = [Image.new("RGB", (112, 112), "gray"), b"broken"]
    poorness = embed(tiny.to(device), images, detect=False).poorness
    torch.testing.assert_close(poorness, torch.tensor([1, torch.nan]), equal_nan=True)


def test_poorness_does_not_depend_on_batch_size_or_autocast(tiny, paths, device):
    expected = embed(tiny.to(device), paths[:11], detect=False).poorness
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(embed(tiny, paths[:11], detect=False, batch_size=1).poorness, expected)


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        ("clean", 0, 0.1),
        ("dark", 0, 0.1),
        ("blur 2", 0.1, POOR),
        *((name, POOR, 1) for name in ("blur 5", "42 pixels wide", "dark and noisy", "dithered")),
    ],
)
def test_poorness_responds_to_degradation(sface, paths, name, low, high):
    rng = np.random.default_rng(0)
    images = [DEGRADATIONS[name](Image.open(path), rng) for path in paths[:40:5]]
    assert low <= np.nanmedian(measure_images(sface, images)) <= high


def test_poorness_is_equal_across_fairface_races_and_ages(sface, fairface):
    labels = pl.read_csv(fairface / "images.csv.gz")
    available = [f"train/{path.name}" for path in (fairface / "images/train").iterdir()]
    labels = labels.filter(pl.col("image").is_in(available)).group_by("race").head(30)
    images = [Image.open(fairface / "images" / name) for name in labels["image"]]
    labels = labels.with_columns(poorness=measure_images(sface, images))
    assert (labels["poorness"] >= POOR).mean() <= 0.01
    for column in ("race", "age_group"):
        means = labels.group_by(column).agg(pl.mean("poorness"))["poorness"]
        assert means.max() - means.min() < 0.06


@pytest.mark.parametrize(("radius", "low", "high"), [(0, 0, 0.1), (2.5, 0.3, POOR), (7, 0.7, 1)])
def test_poorness_is_equal_across_london_ethnicities(sface, london, radius, low, high):
    labels = pl.read_csv(london / "images.csv", infer_schema=False)
    labels = labels.unique("identity", keep="last", maintain_order=True)
    means = []
    for ethnicity in ("black", "east_asian", "white"):
        names = labels.filter(ethnicity=ethnicity)["image"][:13]
        blur = ImageFilter.GaussianBlur(radius)
        images = [Image.open(london / "images" / name).filter(blur) for name in names]
        means.append(np.nanmean(measure_images(sface, images)))
    assert low <= min(means) <= max(means) <= high
    assert max(means) - min(means) < 0.1
