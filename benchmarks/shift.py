"""What `check_shift` says of LFW people who are not in the calibration set."""

import argparse
import io
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import torch
from PIL import Image, ImageFilter
from tabulate import tabulate
from torch import Tensor

from faircal_torch import Backbone, Baseline, Faces, embed
from faircal_torch.calibrators.shift import Shift
from faircal_torch.data import read_faces, read_images
from faircal_torch.faces import find_photos

MODELS = ("facenet-webface", "sface")
TRIES = 50


def narrowed(photo: Image.Image, width: int) -> Image.Image:
    """The photo scaled down to this width and back."""
    small = photo.resize((width, width), Image.Resampling.BOX)
    return small.resize(photo.size, Image.Resampling.BILINEAR)


def compressed(photo: Image.Image, quality: int) -> Image.Image:
    photo.save(saved := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(saved)


CHANGES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "Photos as they are": lambda photo: photo,
    "Photos at 83 px": lambda photo: narrowed(photo, 83),
    "Photos at 42 px": lambda photo: narrowed(photo, 42),
    "Photos at JPEG quality 5": lambda photo: compressed(photo, 5),
    "Photos blurred at radius 5": lambda photo: photo.filter(ImageFilter.GaussianBlur(5)),
}


def embed_changed(backbone: Backbone, folder: Path, names: list[str], change: Callable) -> Faces:
    photos = {name: change(Image.open(folder / name).convert("RGB")) for name in names}
    return embed(backbone, photos)


def shifts(lfw: Path, model: str) -> Iterator[tuple[str, list[Shift]]]:
    """Each kind of new faces, and the result of each try."""
    faces = read_faces(lfw / f"{model}.npz")
    listed = read_images(lfw / "images.csv", faces, group="lookalike")
    table, people = faces.embeddings[listed.rows].float(), listed.identities
    names = find_photos(lfw / "images")
    row_of = {faces.names[row]: position for position, row in enumerate(listed.rows.tolist())}
    with_photos = torch.tensor([row_of[name] for name in names])
    new = torch.isin(people, people[with_photos]) | (people % 3 == 0)
    check = Baseline().fit(table[~new], identities=people[~new]).check_shift
    generator = torch.Generator().manual_seed(0)

    def some(pool: Tensor, count: int) -> Iterator[Tensor]:
        for _ in range(TRIES):
            yield torch.isin(people, pool[torch.randperm(len(pool), generator=generator)[:count]])

    others, busiest = people[new].unique(), people[new].bincount().topk(30).indices
    for count in (15, 100, 1000):
        yield f"{count:,} other people", [check(table[rows]) for rows in some(others, count)]
    yield "5 much-photographed people", [check(table[rows]) for rows in some(busiest, 5)]
    rotation = torch.linalg.qr(torch.randn(2 * table.shape[1:], generator=generator)).Q
    yield "Another model, 30 people", [check(table[rows] @ rotation) for rows in some(others, 30)]
    groups = [new & (listed.groups == code) for code in range(len(listed.group_names))]
    yield "One look-alike group", [check(table[rows]) for rows in groups]

    backbone, folder = Backbone(model), lfw / "images"
    for name, change in CHANGES.items():
        yield name, [check(embed_changed(backbone, folder, names[::5], change))]

    # Each person's last photo stands for that of an ID card: small, grey and compressed.
    cards = embed_changed(
        backbone,
        folder,
        names[4::5],
        lambda photo: compressed(narrowed(photo, 60).convert("L"), 30),
    )
    table[with_photos[4::5][cards.found]] = cards.embeddings[cards.found]
    halves = (half[with_photos] for half in some(people[with_photos].unique(), 60))
    table, mixed = table[with_photos], people[with_photos]
    fits = ((Baseline().fit(table[half], identities=mixed[half]), half) for half in halves)
    yield (
        "Selfies and ID photos, in both sets",
        [cal.check_shift(table[~half]) for cal, half in fits],
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shift", description=__doc__)
    lfw = os.environ.get("FAIRCAL_TEST_LFW")
    parser.add_argument("--lfw", type=Path, default=lfw, required=lfw is None)
    args = parser.parse_args()
    rows: dict[str, list[str]] = {}
    for model in MODELS:
        for name, tries in shifts(args.lfw, model):
            flagged, score = sum(t.unlike for t in tries), median(t.score for t in tries)
            rows.setdefault(name, [name]).append(f"{flagged} of {len(tries)} ({score:.1f})")
    print(tabulate(rows.values(), ["Flagged (median score)", *MODELS], tablefmt="github"))


if __name__ == "__main__":
    main()
