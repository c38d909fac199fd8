"""`Gallery.threshold`, against searches for people who are not enrolled."""

import re

import pytest
import torch

from faircal_torch import Baseline, Faces, Gallery, InputError
from faircal_torch.synthetic import synthetic_faces

FPIR = 0.1


def rates(gallery, strangers, groups):
    """Each group's false alarms per search, over the rate asked for."""
    best = gallery.search(strangers.flatten(0, 1), 1).log_odds.view(len(strangers), -1)
    alarms = (best >= gallery.threshold(FPIR, log_odds=True)).float().mean(1)
    return groups.bincount(alarms) / groups.bincount() / FPIR


@pytest.mark.parametrize("photos, labelled", [(1, False), (2, True), (2, False)])
def test_the_worst_group_gets_the_rate(crowd, photos, labelled):
    cal, table, groups = crowd
    identities = torch.arange(800).repeat_interleave(photos) if labelled else None
    enrolled = table[:800, :photos]
    if not labelled:  # only photos that clearly match can be told without labels
        enrolled = enrolled + enrolled[:, :1]
    gallery = Gallery(cal, enrolled.flatten(0, 1), identities=identities)
    assert 0.5 < rates(gallery, table[800:], groups[800:]).max() < 1.4


def test_it_holds_for_a_group_that_the_calibrator_overrates(crowd):
    _, table, groups = crowd
    known = table[groups < 2][-300:]
    cal = Baseline().fit(known.flatten(0, 1), identities=torch.arange(900) // 3)
    kept = groups[:800] < 3
    found = rates(Gallery(cal, table[:800, 0][kept]), table[800:], groups[800:])
    assert 0.5 < found[2] < 1.6 and found[0] < 0.1


def test_it_follows_the_gallery_and_the_prior(crowd):
    cal, table, _ = crowd
    gallery = Gallery(cal, table[:150, 0])
    small = gallery.threshold(FPIR, log_odds=True)
    assert gallery.threshold(FPIR) == pytest.approx(torch.tensor(small).sigmoid())
    moved = gallery.threshold(FPIR, log_odds=True, prior=0.001) - small
    assert moved == pytest.approx(
        cal.threshold(0.01, log_odds=True, prior=0.001) - cal.threshold(0.01, log_odds=True)
    )
    gallery.add(table[150:1000, 0])
    assert gallery.threshold(FPIR, log_odds=True) > small + 0.5
    gallery.remove(range(150, 1000))
    assert gallery.threshold(FPIR, log_odds=True) == pytest.approx(small, abs=1e-3)


def test_a_small_gallery_goes_by_the_rate_per_pair_or_refuses(crowd):
    cal, table, _ = crowd
    gallery = Gallery(cal, table[:5, 0])
    assert gallery.threshold(0.01) == cal.threshold(0.01 / 5)
    with pytest.raises(InputError, match=r"cannot be supported.*10,000,000 people") as refusal:
        gallery.threshold(1e-6)
    lowest = float(re.search(r"is about (\S+)\. ", str(refusal.value))[1])
    assert gallery.threshold(lowest) > gallery.threshold(0.01)
    with pytest.raises(InputError):
        gallery.threshold(lowest * 0.8)
    with pytest.raises(InputError, match="empty"):
        Gallery(cal).threshold(0.01)
    failed = Faces(torch.full((1, 256), torch.nan), ["ann"], {"ann": "no face"})
    assert Gallery(cal, failed).threshold(0.01) == cal.threshold(0.01)


def test_many_photos_of_one_person_need_their_identity(crowd):
    cal, table, _ = crowd
    frames = table[0, 0] + 0.02 * table[200:260, 0]
    faces, people = torch.cat([table[:150, 0], frames]), [*range(150), *[0] * 60]
    with pytest.raises(InputError, match="say who is who"):
        Gallery(cal, faces).threshold(FPIR)
    alone = Gallery(cal, table[:150, 0]).threshold(FPIR, log_odds=True)
    labelled = Gallery(cal, faces, identities=people).threshold(FPIR, log_odds=True)
    assert labelled == pytest.approx(alone, abs=0.3)


def test_a_map_too_coarse_for_the_rate_is_refused():
    table, people, _ = synthetic_faces(n_people=300, photos=2, width=8)
    cal = Baseline(map="binning", n_bins=3).fit(table[:200], identities=people[:200])
    with pytest.raises(InputError, match="too coarse"):
        Gallery(cal, table[200::2]).threshold(FPIR)
