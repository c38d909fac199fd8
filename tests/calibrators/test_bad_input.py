"""Bad input gets an error that names the cause."""

import pytest
import torch

from faircal_torch import FairCal, InputError


@pytest.mark.parametrize(
    ("value", "cause"),
    [(torch.nan, "NaN"), (torch.inf, "infinite"), (0.0, "zero vector"), (1e25, "length")],
)
def test_unusable_rows(fitted, labelled, value, cause):
    good, pairs, same = labelled
    bad = good.clone()
    bad[5] = value
    for call in (
        lambda: fitted(good, bad),
        lambda: fitted.score_pairs(bad, pairs),
        lambda: fitted.score_matrix(good[:9], bad[:9]),
        lambda: fitted.score_matrix(bad[:9], good[:9]),
        lambda: fitted.check_shift(bad),
        lambda: type(fitted)().fit(bad, pairs, same),
    ):
        with pytest.raises(InputError, match=f"row 5 of .*{cause}"):
            call()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda cal, z: cal(z[:, :7], z[:, :7]), "width 7"),
        (lambda cal, z: cal(z[:2], z[:3]), "2 rows"),
        (lambda cal, z: cal(z[0], z[1]), "shape"),
        (lambda cal, z: cal(z.long(), z), "floating point"),
        (lambda cal, z: cal("a.jpg", z), "array of numbers"),
        (lambda cal, z: cal(z, z, prior=1), "prior"),
        (lambda cal, z: cal.score_pairs(z, [[0, len(z)]]), "out of range"),
        (lambda cal, z: cal.score_pairs(z, [[-1, 0]]), "row -1"),
        (lambda cal, z: cal.score_pairs(z, [[0.0, 1.0]]), "integer"),
        (lambda cal, z: cal.score_pairs(z, [0, 1]), "shape"),
        (lambda cal, z: cal.threshold(5), "between 0 and 1"),
        (lambda cal, z: cal.fit(z), "identities"),
        (lambda cal, z: cal.fit(z, [[0, 1], [2, 3]], [1, 1]), "one class"),
        (lambda cal, z: cal.fit(z, [[0, 1], [2, 3]], [1, -1]), "0 or 1"),
        (lambda cal, z: cal.fit(z, [[0, 1], [2, 3]], [1]), "one label per pair"),
        (lambda cal, z: cal.fit(z, identities=range(len(z))), "at least twice"),
        (lambda cal, z: cal.fit(z, identities=["a"]), "one label per face"),
        (lambda cal, z: cal.fit(z[:3], identities=["a", "a", None]), "face 2 is missing"),
        (lambda cal, z: FairCal()(z, z), "not fitted"),
        (lambda cal, z: FairCal().threshold(0.1), "not fitted"),
        (lambda cal, z: FairCal().save("never.safetensors"), "not fitted"),
        (lambda cal, z: FairCal(seed=2**64), "seed"),
        (lambda cal, z: FairCal(0), "n_clusters"),
        (lambda cal, z: FairCal(9).fit(z[:4], identities=[0, 0, 1, 1]), "4 faces"),
        (lambda cal, z: FairCal(map="platt"), "beta, isotonic, binning"),
        (lambda cal, z: FairCal(shrinkage=2), "shrinkage"),
        (
            lambda cal, z: FairCal(centroids=z[:2, :3]).fit(z[:4], identities=[0, 0, 1, 1]),
            "width 3",
        ),
    ],
)
def test_the_cause_is_named_and_the_fit_survives(labelled, call, cause):
    table, pairs, same = labelled
    cal = FairCal(2).fit(table, pairs[:2000], same[:2000])
    before = cal(table[:9], table[9:18])
    with pytest.raises(InputError, match=cause):
        call(cal, table)
    assert torch.equal(cal(table[:9], table[9:18]), before)
