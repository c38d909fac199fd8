"""FairCal on real embeddings: the authors' outputs, and five folds with the defaults."""

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss
from torch.nn.functional import normalize

from faircal_torch import Baseline, CohortCal, FairCal
from faircal_torch.core.labels import encode_labels
from faircal_torch.core.people import person_means
from faircal_torch.data import folder_identities, read_faces, read_pairs


def read(lfw, embeddings, pairs):
    return read_pairs(lfw / f"pairs-{pairs}.csv.gz", read_faces(lfw / f"{embeddings}.npz"))


def held_out(cal, listed, fold):
    train = listed.folds != fold
    cal.fit(listed.faces, listed.pairs[train], listed.same[train])
    scores = cal.score_pairs(listed.faces, listed.pairs[~train], log_odds=True)
    return scores.double(), listed.same[~train], listed.groups[~train, 0]


@pytest.mark.parametrize("kind", ["beta", "isotonic", "binning"])
def test_the_authors_outputs(lfw, kind):
    listed, theirs = (
        read(lfw, "facenet-webface", "lookalike"),
        np.load(lfw / "reference-outputs.npz"),
    )
    for cal in (FairCal(centroids=theirs["centroids"], map=kind, shrinkage=0), Baseline(map=kind)):
        ours = held_out(cal, listed, 5)[0].sigmoid().numpy()
        assert np.abs(ours - theirs[f"{cal.method}_{kind}"]).mean() < 0.0015


def test_the_default_is_fairer_on_facenet_and_its_thresholds_hold(lfw):
    listed, cal, figures = read(lfw, "facenet-webface", "lookalike"), FairCal(), []
    for fold in range(1, 6):
        scores, same, groups = held_out(cal, listed, fold)
        impostors, groups = scores[~same], groups[~same]
        rates = (
            groups.bincount((impostors >= impostors.quantile(0.99)).double()) / groups.bincount()
        )
        tpr = (scores[same] > impostors.quantile(0.999)).double().mean()
        held = [
            (impostors >= cal.threshold(f, log_odds=True)).double().mean() / f
            for f in (0.01, 0.001)
        ]
        figures.append([tpr, (rates - rates.mean()).abs().mean(), *held])
    tpr, aad, *ratios = np.mean(figures, axis=0)
    assert tpr >= 0.88
    assert aad <= 0.0032
    assert all(0.7 <= ratio <= 1.3 for ratio in ratios)


@pytest.mark.parametrize("pairs", ["lookalike", "gender"])
def test_the_default_does_no_harm_on_a_strong_model(lfw, pairs):
    listed = read(lfw, "sface", pairs)

    def loss(cal):
        folds = (held_out(cal, listed, fold) for fold in range(1, 6))
        return np.mean([log_loss(same, scores.sigmoid()) for scores, same, _ in folds])

    assert loss(FairCal()) <= 1.03 * loss(Baseline())


@pytest.mark.parametrize("method", [FairCal, CohortCal])
def test_unlinked_photos_of_one_person_make_no_centre(lfw, method):
    """Each photo is in one genuine pair at most, so a celebrity passes for hundreds of people."""
    faces = read_faces(lfw / "facenet-webface.npz")
    unit, people = (
        normalize(faces.embeddings.float()),
        encode_labels(folder_identities(faces.names)).codes,
    )
    neighbours = people.argsort(stable=True).view(-1, 2)
    strangers = torch.randint(len(unit), (6000, 2), generator=torch.Generator().manual_seed(0))
    pairs = torch.cat([neighbours[people[neighbours].diff()[:, 0] == 0], strangers])
    cal = method().fit(unit, pairs, people[pairs].diff()[:, 0] == 0)
    means = normalize(person_means(unit, people))
    if method is CohortCal:  # its centres are measured from the mean person
        centres, means = cal.projection[8:], normalize(means - means.mean(0))
    else:
        centres = cal.centroids
    assert (normalize(centres) @ means.T).max() < 0.9
