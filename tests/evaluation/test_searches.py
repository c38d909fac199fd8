"""Rates per search, against a `Gallery` for each person."""

import numpy as np
import pytest
import torch

from faircal_torch import Baseline, Gallery, InputError, evaluate
from faircal_torch.core.pairs import LabelledPairs
from faircal_torch.evaluation.bootstrap import resample_people
from faircal_torch.evaluation.groups import Groups
from faircal_torch.evaluation.methods import Fitted
from faircal_torch.evaluation.report import page
from faircal_torch.evaluation.searches import search_fold, search_table
from faircal_torch.synthetic import synthetic_faces


def test_rates_are_those_of_a_gallery():
    table, people, groups = synthetic_faces(n_people=400, photos=2, width=64)
    is_first = torch.arange(800) % 2 == 0
    data = LabelledPairs.check(table, identities=people, groups=groups, reference=is_first)
    cal, grouping = Baseline().fit(table, identities=people), Groups(data)

    def score(test):
        return (cal.score_pairs(test.embeddings, test.pairs, log_odds=True),) * 2

    searches = search_fold(Fitted(score, None, 0.5), data, grouping)
    found = search_table([searches], grouping, resample_people(400, 100, 0), 0.1, 10)

    hits = Gallery(cal, table[::2]).search(table[1::2], 2)
    stranger = hits.log_odds.where(hits.rows != torch.arange(400)[:, None], -torch.inf).amax(1)
    threshold = stranger.topk(41).values[-1]
    wrong = stranger > threshold, cal(table[::2], table[1::2], log_odds=True) <= threshold
    masks = [groups[::2] >= 0, *(groups[::2] == group for group in range(4))]
    expected = [100 * float(errors[mask].float().mean()) for errors in wrong for mask in masks]
    assert found["value"].to_list() == pytest.approx(expected)
    assert found["value"][4] > found["high"][1] and found["low"][4] < found["value"][4]
    assert found["searches"].to_list() == [400, 100, 100, 100, 100] * 2

    few = search_table([searches], grouping, np.ones((400, 1), np.uint8), 0.01, 10)
    assert few["value"].is_null().all()
    unnamed = LabelledPairs.check(table, data.pairs, data.same)
    with pytest.raises(InputError, match="who is who"):
        search_fold(Fitted(score, None, 0.5), unnamed, Groups(unnamed))


def test_evaluate_reports_searches_by_group(listed, result, monkeypatch):
    found = evaluate(**listed, methods="gst", fpir=0.1, resamples=40)
    alarms = found.searches.filter(metric="fpir", method="baseline")
    assert alarms["group"].to_list() == [None, "A", "B", "C", "D"]
    assert alarms["value"][0] == pytest.approx(10)
    assert alarms["low"][4] > 20 > found.searches.filter(metric="fpir", method="gst")["value"][4]
    monkeypatch.setattr(page, "every_chart", lambda _: [])
    assert "GST: searches among 240 people" in page.render(found)[0]
    assert result.searches.is_empty()
