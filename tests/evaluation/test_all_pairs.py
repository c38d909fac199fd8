import numpy as np
import pytest
import torch
from sklearn.metrics import roc_curve

from faircal_torch import FairCal, evaluate
from faircal_torch.core.pairs import LabelledPairs
from faircal_torch.evaluation import all_pairs
from faircal_torch.evaluation.splits import Split
from faircal_torch.kernels import scan
from faircal_torch.kernels.cosines import pair_cosines
from faircal_torch.synthetic import synthetic_faces

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Cosine:
    def fit(self, embeddings, pairs, same):
        pass

    def score_pairs(self, embeddings, pairs):
        return pair_cosines(embeddings, pairs)


@pytest.fixture(scope="module")
def saved():
    embeddings, people, _ = synthetic_faces(n_people=160, photos=4, width=16)
    pairs = torch.combinations(torch.arange(320))
    return FairCal(4, shrinkage=0).fit(embeddings, pairs, identities=people)


@pytest.mark.parametrize(("listed", "two_conditions"), [(64, False), (64, True), (1024, False)])
def test_all_pairs_agree_with_brute_force(monkeypatch, saved, listed, two_conditions, device):
    for name, value in (("LISTED_FACES", listed), ("BLOCK", 5000), ("SAMPLE", 20_000)):
        monkeypatch.setattr(all_pairs, name, value)
    scans, above = [], scan.above
    monkeypatch.setattr(scan, "above", lambda *a: scans.append(a[0]) or above(*a))
    embeddings, people, groups = synthetic_faces(n_people=160, photos=4, width=16)
    fold, reference = people // 4 % 2, torch.arange(640) % 4 == 0
    labels = {"identities": people, "groups": groups, "folds": fold}
    labels["reference"] = reference if two_conditions else None
    options = {"resamples": 0, "min_errors": 0, "device": device}
    found = evaluate(embeddings, **labels, methods=[Cosine()], calibrator=saved, **options)
    assert (all_pairs.COSINES in scans) or listed == 1024

    scorers = dict.fromkeys(["baseline", "cosine"], pair_cosines)
    scorers["saved"] = lambda *both: saved.score_pairs(*both, log_odds=True)
    for method, score in scorers.items():
        tprs, accepted, totals = [], torch.zeros(4, 4), torch.zeros(4, 4)
        for part in (0, 1):
            pairs = torch.combinations((fold == part).nonzero()[:, 0])
            pairs = pairs[reference[pairs].sum(1) == 1] if two_conditions else pairs
            scores, same = score(embeddings, pairs), people[pairs[:, 0]] == people[pairs[:, 1]]
            tprs.append(np.interp(0.01, *roc_curve(same, scores)[:2]))
            cells, scores = tuple(groups[pairs[~same]].sort().values.T), scores[~same]
            accepted.index_put_(cells, (scores >= scores.quantile(0.99)).float(), accumulate=True)
            totals.index_put_(cells, torch.ones(len(scores)), accumulate=True)
        assert found[method, "tpr@1%"].value == pytest.approx(100 * np.mean(tprs), abs=0.5)
        matrix = found.false_matches.filter(method=method, global_fpr="1%")
        upper = tuple(torch.triu_indices(4, 4))
        assert matrix["impostor_pairs"].to_list() == totals[upper].tolist()
        assert matrix["errors"].to_list() == pytest.approx(accepted[upper].tolist(), abs=3)
        expected = 100 * float(accepted[3, 3] / totals[3, 3])
        assert found[method, "fpr@1%", "3"].value == pytest.approx(expected, rel=0.03)
    data = LabelledPairs.check(embeddings, **labels)
    assert Split.of(data).n_impostors(data) == totals.sum()


def test_no_person_dominates_and_probabilities_assume_the_tested_share(monkeypatch):
    monkeypatch.setattr(all_pairs, "LISTED_FACES", 64)
    embeddings, people, _ = synthetic_faces(n_people=300, photos=4, width=16)
    blur = 0.2 * torch.randn(200, 16, generator=torch.Generator().manual_seed(0))
    embeddings = torch.cat([embeddings, embeddings[0] + blur])
    people = torch.cat([people, torch.zeros(200, dtype=torch.int64)])
    found = evaluate(embeddings, identities=people, methods=[], resamples=0, n_folds=2)
    assert found.support.pairs[0, 1] == 299 * 6 + 15
    assert any("at most 6 photos of each" in note for note in found.notes)
    for fold in found.measured[found.methods[0]]:
        expected, genuine = fold.counts[0].sums[0].sum(), fold.pairs[0, 1]
        assert expected == pytest.approx(genuine, rel=0.2)


def test_a_large_set_gets_two_folds():
    for n_people, n_folds in ((999, 5), (1000, 2)):
        people = torch.arange(2 * n_people) // 2
        data = LabelledPairs.check(torch.ones(len(people), 1), identities=people)
        assert len(Split.of(data).names) == n_folds
