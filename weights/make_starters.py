"""Fit the starter calibrators on FairFace, with its labels, and on LFW.

    python weights/make_starters.py FAIRFACE LFW WORK

FAIRFACE holds `fairface_label_train.csv` and the images that it names. LFW has one subdirectory per
identity. WORK caches the embeddings, so a second run only fits again.
"""

import argparse
from pathlib import Path
from typing import Any

import polars as pl
import torch
from torch import Tensor
from torch.nn.functional import normalize

from faircal_torch import Backbone, CohortCal, Faces, embed, read_faces, write_faces
from faircal_torch.calibrators import clustering
from faircal_torch.calibrators.kinds import find_kinds
from faircal_torch.calibrators.memberships import whitening
from faircal_torch.calibrators.pretrained import STARTERS
from faircal_torch.core.devices import resolve_device
from faircal_torch.core.labels import encode_labels
from faircal_torch.core.people import people_from_pairs, person_means, rank_within
from faircal_torch.faces import find_photos

FAIRFACE_IMAGE_COUNT = 24_000
IMAGES_PER_IDENTITY = 4  # LFW has 530 images of one man
DEGRADED_COUNT = 4_000
HELD_OUT_STRIDE = 10  # every tenth identity is left out of the fit, for the membership test
ANCHOR_CLUSTER_COUNT, ANCHOR_COUNT = 32, 384
LINK_MARGIN = 0.13  # of the cosine; set on FairFace with SFace and FaceNet together
AGE_GROUPS = {
    "0-9": ("0-2", "3-9"),
    "10-19": ("10-19",),
    "20-39": ("20-29", "30-39"),
    "40-59": ("40-49", "50-59"),
    "60+": ("60-69", "more than 70"),
}
ATTRIBUTES = ("race", "gender", "age_group")


def fit_starter(faces: Faces, labels: pl.DataFrame) -> CohortCal:
    """The recipe. `labels` has `identity` and `ATTRIBUTES`, which are null for LFW's rows."""
    identity_ids = encode_labels(labels["identity"].to_list()).codes
    unit, is_lfw = normalize(faces.embeddings.float()), labels["race"].is_null().to_torch()
    groups: dict[str, Any] = {name: labels[name].to_list() for name in ATTRIBUTES}
    # LFW has no labels. Its latent groups, which follow gender, are found apart from FairFace.
    lfw_ids = identity_ids[is_lfw].unique(return_inverse=True)[1]
    latent_groups = find_kinds(normalize(person_means(unit[is_lfw], lfw_ids)))[lfw_ids]
    for row, group in zip(is_lfw.nonzero()[:, 0].tolist(), latent_groups.tolist(), strict=True):
        groups["race"][row] = f"LFW {group}"
    cal = CohortCal(pretrained=False).fit(faces, identities=identity_ids, groups=groups)
    if faces.degraded is not None:
        unit = torch.cat([unit, faces.degraded.embeddings])
    return cal.mark_as_starter("FairFace and LFW", synthesize_anchors(unit))


def synthesize_anchors(unit: Tensor) -> Tensor:
    """`[ANCHOR_COUNT, D]` draws from a Gaussian mixture fitted to `unit`. None is anyone's face."""
    generator = torch.Generator().manual_seed(0)
    clusters = clustering.nearest_centroid(unit, clustering.kmeans(unit, ANCHOR_CLUSTER_COUNT))
    anchors = []
    for cluster in clusters.sort().values[:: len(unit) // ANCHOR_COUNT][:ANCHOR_COUNT]:
        members = unit[clusters == cluster]
        weights = torch.randn(len(members), generator=generator) / len(members) ** 0.5
        anchors.append(members.mean(0) + weights @ (members - members.mean(0)))
    return normalize(torch.stack(anchors))


def measure_membership(cal: CohortCal, members: Tensor, outsiders: Tensor) -> float:
    """The fraction of `members` that are nearer to a saved vector than 99% of `outsiders` are.

    The attacker whitens with half of the members, and is tested on the other half.
    """
    members, public = members[::2], members[1::2]
    mean = public.mean(0)
    whiten = whitening(public - mean, floor=0.01)
    saved = normalize(torch.cat([cal.projection, cal.anchors - mean]) @ whiten)
    inside, outside = (
        (normalize((faces - mean) @ whiten) @ saved.T).abs().amax(1)
        for faces in (members, outsiders)
    )
    return (inside > outside.quantile(0.99)).float().mean().item()


def link_identities(tables: list[Tensor]) -> Tensor:
    """`[N]` model-labelled identities of FairFace, which has none, although people recur.

    Two images are linked if their cosine, averaged over the backbones' `tables` `[N, D]`, is
    `LINK_MARGIN` above those with their tenth nearest neighbors.
    """
    joined = torch.cat([normalize(table.float()) for table in tables], dim=1) / len(tables) ** 0.5
    tops = [(block @ joined.T).topk(11) for block in joined.split(1024)]
    cosines, rows = (torch.cat(part)[:, 1:] for part in zip(*tops, strict=True))
    margins = cosines - (cosines[:, -1:] + cosines[rows, -1]) / 2
    first, column = (margins > LINK_MARGIN).nonzero().unbind(1)
    return people_from_pairs(len(joined), torch.stack([first, rows[first, column]], dim=1))


def read_labels(fairface: Path, lfw: Path) -> pl.DataFrame:
    """`name`, `path`, `ATTRIBUTES` and, for LFW only, `identity` of each image to embed."""
    age_groups = {age: group for group, ages in AGE_GROUPS.items() for age in ages}
    fairface_labels = pl.read_csv(
        fairface / "fairface_label_train.csv", n_rows=FAIRFACE_IMAGE_COUNT
    )
    fairface_labels = fairface_labels.select(
        "race",
        "gender",
        name="fairface/" + pl.col("file"),
        path=f"{fairface}/" + pl.col("file"),
        age_group=pl.col("age").replace_strict(age_groups),
    )
    lfw_labels = pl.DataFrame({"file": find_photos(lfw)}).select(
        name="lfw/" + pl.col("file"),
        path=f"{lfw}/" + pl.col("file"),
        identity=pl.col("file").str.split("/").list.first(),
    )
    lfw_labels = lfw_labels.filter(pl.int_range(pl.len()).over("identity") < IMAGES_PER_IDENTITY)
    return pl.concat([fairface_labels, lfw_labels], how="diagonal")


def embed_images(name: str, labels: pl.DataFrame, args: argparse.Namespace) -> Faces:
    """The embeddings of the images of `labels`, from the work directory if they are there."""
    cache = args.work / f"{Path(name).stem}.npz"
    if not cache.exists():
        backbone = Backbone(name, preprocess=args.preprocess).to(resolve_device(None))
        images = dict(labels.select("name", "path").iter_rows())
        write_faces(embed(backbone, images, degraded_count=DEGRADED_COUNT), cache)
    return read_faces(cache)


def take_names(faces: Faces, names: pl.Series) -> Faces:
    rows = {name: row for row, name in enumerate(faces.names)}
    return faces.take(torch.tensor([rows[name] for name in names]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("fairface", "lfw", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument(
        "--backbones", nargs="+", default=["sface", "facenet-webface"], help="names or model files"
    )
    parser.add_argument("--preprocess", help="of a model file, such as arcface")
    parser.add_argument("--output", type=Path, default=STARTERS)
    args = parser.parse_args()

    labels = read_labels(args.fairface, args.lfw)
    embedded = {name: embed_images(name, labels, args) for name in args.backbones}
    for faces in embedded.values():
        labels = labels.filter(pl.col("name").is_in(list(set(faces.names) - faces.failed.keys())))
    names = labels.filter(pl.col("identity").is_null())["name"]
    linked = link_identities([take_names(faces, names).embeddings for faces in embedded.values()])
    identities = [*map(str, linked.tolist()), *labels["identity"].drop_nulls()]
    identity_ids = encode_labels(identities).codes
    ranks = rank_within(identity_ids, torch.arange(len(labels)))
    labels = labels.with_columns(identity=identity_ids.numpy(), rank=ranks.numpy())
    is_held_out = pl.col("identity") % HELD_OUT_STRIDE == 0
    fitted = labels.filter(~is_held_out, pl.col("rank") < IMAGES_PER_IDENTITY)

    for name, faces in embedded.items():
        cal = fit_starter(take_names(faces, fitted["name"]), fitted)
        members, outsiders = (
            normalize(take_names(faces, labels.filter(mask, rank=0)["name"]).embeddings.float())
            for mask in (~is_held_out, is_held_out)
        )
        print(cal.summary())
        fraction = measure_membership(cal, members, outsiders)
        print(f"{name}: members identified at 1% false alarms: {fraction:.1%}")
        cal.save(path := args.output / f"{Path(name).stem}.safetensors")
        path.chmod(0o644)  # `save` writes for the owner alone, but this is installed for everyone


if __name__ == "__main__":
    main()
