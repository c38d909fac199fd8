"""Error rates on degraded images at `threshold(1e-3)`, in percent.

python -m benchmarks.degradations lfw london low-resolution --all-lfw DIRECTORY --cache DIRECTORY
"""

import argparse
import os
import warnings
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from pathlib import Path

import numpy as np
import polars as pl
import torch
from tabulate import tabulate

from faircal_torch import Baseline, CohortCal, FairCal, load, read_faces
from faircal_torch.faces import find_photos
from faircal_torch.verifier import load_starter

from .damage import DEGRADATIONS, make_blur, make_downscaling
from .degraded_sets import CachedEmbedder

BACKBONES = ("sface", "facenet-webface")
METHODS = {
    "cohortcal": partial(CohortCal, pretrained=False),
    "faircal": FairCal,
    "baseline": Baseline,
}
FPR = 1e-3
COPY_COUNT = 1250
LONDON_BLUR_RADIUS = 2.5
LOW_RESOLUTION_IDENTITY_COUNT, LOW_RESOLUTION_SIDES = 1000, range(42, 65)


def get_identities(names):
    return np.array([name.split("/")[0] for name in names])


def group_by_identity(names):
    return [list(group) for _, group in groupby(sorted(names), lambda name: name.split("/")[0])]


def select_faces(faces, mask):
    return faces.take(torch.from_numpy(np.flatnonzero(mask)))


def score_all_pairs(calibrator, faces, identities):
    """Return the log-odds of the impostor and of the genuine pairs of the detected faces."""
    is_valid = faces.found.numpy()
    embeddings, identities = faces.embeddings[is_valid], identities[is_valid]
    first, second = np.triu_indices(len(identities), 1)
    scores = calibrator.score_matrix(embeddings, embeddings, log_odds=True).numpy()[first, second]
    is_genuine = identities[first] == identities[second]
    return scores[~is_genuine], scores[is_genuine]


def compute_acceptance_rates(calibrator, faces, identities):
    """Return the FPR and TPR at `threshold(FPR)`, in percent, over the detected faces."""
    threshold = calibrator.threshold(FPR, log_odds=True)
    scores = score_all_pairs(calibrator, faces, identities)
    return tuple(100 * (values >= threshold).mean() for values in scores)


def format_rates(rates, extra_digits=0):
    return f"{rates[0]:.{2 + extra_digits}f} / {rates[1]:.{1 + extra_digits}f}"


def load_lfw_split(embedder, lfw, all_lfw):
    """Return calibration faces with degraded copies, and clean test faces of other identities.

    The test identities are those in `lfw/images` and a third of the others.
    """
    faces = read_faces(lfw / f"{embedder.backbone_name}.npz")
    identities = get_identities(faces.names)
    is_test = np.unique(identities, return_inverse=True)[1] % 3 == 1
    is_test |= np.isin(identities, get_identities(find_photos(lfw / "images")))
    calibration = select_faces(faces, ~is_test)
    names = [group[0] for group in group_by_identity(calibration.names)][::3][:COPY_COUNT]
    sources = embedder.embed_set("lfw copies", all_lfw, names, degraded_count=COPY_COUNT)
    rows = torch.tensor([calibration.names.index(name) for name in sources.names])
    copies = sources.degraded._replace(source_rows=rows[sources.degraded.source_rows])
    test_groups = group_by_identity(select_faces(faces, is_test).names)
    test = select_faces(faces, np.isin(faces.names, [n for g in test_groups for n in g[:4]]))
    return replace(calibration, degraded=copies), test


def embed_low_resolution_set(embedder, all_lfw):
    """Return up to three images of each identity, at random low resolutions, with their copies."""
    groups = [group[:3] for group in group_by_identity(find_photos(all_lfw)) if len(group) > 1]
    names = [name for group in groups[:LOW_RESOLUTION_IDENTITY_COUNT] for name in group]

    def downscale_image(image, rng):
        return make_downscaling(rng.choice(LOW_RESOLUTION_SIDES))(image, rng)

    return embedder.embed_set("lfw low resolution", all_lfw, names, downscale_image, COPY_COUNT)


def fit_calibrator(method, faces):
    return method().fit(faces, identities=get_identities(faces.names))


def build_calibrators(embedder, args):
    """Return the calibrators of `args.calibrators` by name, fitted where the name is a method."""
    load_split = cache(partial(load_lfw_split, embedder, args.lfw, args.all_lfw))
    calibrators = {}
    for name in args.calibrators:
        if name == "starter":
            calibrators[name] = load_starter(embedder.backbone_name)
        elif name in METHODS:
            calibrators[name] = fit_calibrator(METHODS[name], load_split()[0])
        else:
            calibrators[Path(name).stem] = load(name)
    return calibrators


def measure_lfw(embedder, calibrators, args):
    """FPR / TPR when both images of a pair are degraded, and the cost of the copies."""
    directory = args.lfw / "images"
    names = [name for group in group_by_identity(find_photos(directory)) for name in group[:2]]
    rows = []
    for degradation, degrade in DEGRADATIONS.items():
        faces = embedder.embed_set(f"lfw {degradation}", directory, names, degrade)
        identities = get_identities(faces.names)
        rates = (compute_acceptance_rates(c, faces, identities) for c in calibrators.values())
        rows.append([degradation, len(faces.failed), *map(format_rates, rates)])
    yield rows, [f"No face, of {len(names)}", *calibrators]

    if methods := [name for name in calibrators if name in METHODS]:
        calibration, test = load_lfw_split(embedder, args.lfw, args.all_lfw)
        rows, identities = [], get_identities(test.names)
        for name in methods:
            without_copies = fit_calibrator(METHODS[name], replace(calibration, degraded=None))
            compared = without_copies, calibrators[name]
            rates = (compute_acceptance_rates(c, test, identities) for c in compared)
            rows.append([name, *(format_rates(pair, 1) for pair in rates)])
        yield rows, [f"{len(test):,} clean images, fit without copies", "With copies"]


def measure_london(embedder, calibrators, args):
    """FPR / FNR by ethnicity on the London Set, clean and blurred."""
    directory = args.london / "images"
    labels = pl.read_csv(args.london / "images.csv", infer_schema=False)
    ethnicity_by_name = dict(labels.select("image", "ethnicity").iter_rows())
    rows = []
    blur = {f"blur {LONDON_BLUR_RADIUS}": make_blur(LONDON_BLUR_RADIUS)}
    for condition, degrade in ({"clean": None} | blur).items():
        faces = embedder.embed_set(
            f"london {condition}", directory, find_photos(directory), degrade
        )
        ethnicities = np.array([ethnicity_by_name[name] for name in faces.names])
        for ethnicity in np.unique(ethnicities):
            group = select_faces(faces, ethnicities == ethnicity)
            identities = get_identities(group.names)
            if (identity_count := len(set(identities))) > 1:
                rates = (
                    compute_acceptance_rates(c, group, identities) for c in calibrators.values()
                )
                cells = (format_rates((fpr, 100 - tpr)) for fpr, tpr in rates)
                rows.append([f"{condition}, {ethnicity}", identity_count, *cells])
    yield rows, ["Identities", *calibrators]


def measure_low_resolution(embedder, calibrators, args):
    """Fit and test on low-resolution images, by halves of the identities, with both orders."""
    faces = embed_low_resolution_set(embedder, args.all_lfw)
    identities = get_identities(faces.names)
    is_odd = np.unique(identities, return_inverse=True)[1] % 2 == 1
    variants = {"faircal, shrinkage=0": (partial(FairCal, shrinkage=0), faces)}
    for name in filter(METHODS.__contains__, args.calibrators):
        variants[f"{name}, no copies"] = METHODS[name], replace(faces, degraded=None)
        variants[name] = METHODS[name], faces
    rows = []
    for name, (method, source) in variants.items():
        results = []
        for is_test in (is_odd, ~is_odd):
            calibrator = fit_calibrator(method, select_faces(source, ~is_test))
            test = select_faces(faces, is_test), identities[is_test]
            impostor, genuine = score_all_pairs(calibrator, *test)
            exact_tpr = 100 * (genuine > np.quantile(impostor, 1 - FPR)).mean()
            results.append([*compute_acceptance_rates(calibrator, *test), exact_tpr])
        *rates, exact_tpr = np.mean(results, axis=0)
        rows.append([name, format_rates(rates, 1), f"{exact_tpr:.1f}"])
    yield rows, ["FPR / TPR at the threshold", f"TPR at a test FPR of {FPR}"]


PARTS = {"lfw": measure_lfw, "london": measure_london, "low-resolution": measure_low_resolution}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.degradations", description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--backbones", nargs="+", default=BACKBONES)
    parser.add_argument(
        "--calibrators",
        nargs="+",
        default=["starter", *METHODS],
        help=f"starter, a method to fit ({', '.join(METHODS)}), or a calibrator file",
    )
    parser.add_argument("--lfw", type=Path, default=os.environ.get("FAIRCAL_TEST_LFW"))
    parser.add_argument("--london", type=Path, default=os.environ.get("FAIRCAL_TEST_LONDON"))
    parser.add_argument("--all-lfw", type=Path, help="all of LFW's images, a directory an identity")
    parser.add_argument("--cache", type=Path, help="a directory in which to keep the embeddings")
    args = parser.parse_args()
    needs_fit = not METHODS.keys().isdisjoint(args.calibrators)
    required = {
        "--lfw": (needs_fit or "lfw" in args.parts, args.lfw),
        "--london": ("london" in args.parts, args.london),
        "--all-lfw": (needs_fit or "low-resolution" in args.parts, args.all_lfw),
    }
    for option, (is_required, value) in required.items():
        if is_required and value is None:
            parser.error(f"these parts and calibrators require {option}")
    return args


def main():
    args = parse_arguments()
    warnings.simplefilter("ignore", UserWarning)  # a fit's notes
    for backbone_name in args.backbones:
        embedder = CachedEmbedder(backbone_name, args.cache)
        needs_calibrators = args.parts != ["low-resolution"]
        calibrators = build_calibrators(embedder, args) if needs_calibrators else {}
        for part in args.parts:
            print(PARTS[part].__doc__, end="\n\n")
            for rows, headers in PARTS[part](embedder, calibrators, args):
                table = tabulate(rows, [backbone_name, *headers], "github", disable_numparse=True)
                print(table, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
