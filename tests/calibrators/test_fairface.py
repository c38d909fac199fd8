"""CohortCal against Baseline, by the protocol of `benchmarks.fairface`."""


def test_cohortcal_without_labels_reduces_race_and_age_ratios(fairface, lfw):
    from benchmarks.fairface import ROUTES, Protocol  # needs polars

    protocol = Protocol("sface", fairface, lfw, weights=None, cache=None)
    baseline, actual = (protocol.measure(ROUTES[r](protocol, 0)) for r in ("cosine", "no-labels"))
    assert actual["Race ratio"] < min(2, baseline["Race ratio"] / 3)
    assert actual["Age ratio"] < min(5, baseline["Age ratio"] / 3)
    assert actual["Safe TPR"] >= baseline["Safe TPR"]
    assert 0.5 < actual["Worst at 1e-03"] < 2.5
    assert 0.5 < actual["Worst at 1e-04"] < 2.5
