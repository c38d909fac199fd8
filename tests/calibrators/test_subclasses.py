"""A calibrator of the user's own gets everything, and always its own formula."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from faircal_torch import Calibrator, CohortCal, FairCal, InputError, load
from faircal_torch.calibrators import METHODS, storage
from faircal_torch.core.pairs import LabelledPairs
from faircal_torch.kernels import dispatch


@pytest.fixture(autouse=True)
def forget_new_methods():
    before = dict(METHODS)
    yield
    METHODS.clear()
    METHODS.update(before)


@pytest.mark.parametrize("parent", [FairCal, CohortCal])
def test_an_overridden_formula_is_used_for_scores_thresholds_and_files(parent, labelled, tmp_path):
    class Lower(parent):
        def __init__(self, by, **settings):
            super().__init__(**settings)
            self.by = by

        def pair_log_odds(self, cosine, first, second):
            return super().pair_log_odds(cosine, first, second) - self.by

    table, pairs, same = labelled
    plain, lower = (
        cal.fit(table, pairs[::3], same[::3]) for cal in (parent(seed=2), Lower(5, seed=2))
    )
    lower.save(tmp_path / "lower")
    again = load(tmp_path / "lower")
    assert (type(again), again.by, again.seed) == (Lower, 5, 2)
    expected = plain.score_pairs(table.double(), pairs, log_odds=True).float() - 5
    with dispatch.compiling_from(1):
        assert_close(again.score_pairs(table, pairs, log_odds=True), expected, atol=2e-3, rtol=1e-4)
    assert dispatch.last_path() == "torch"
    thresholds = [cal.threshold(0.02, log_odds=True) for cal in (plain, again)]
    assert thresholds[0] - thresholds[1] == pytest.approx(5, abs=0.5)


def test_the_kernels_stay_only_while_both_steps_do(labelled, monkeypatch):
    class Renamed(FairCal):
        pass

    cal = Renamed(4).fit(*labelled)
    assert cal.formula().fused is not None
    with monkeypatch.context() as patch:
        patch.setattr(FairCal, "pair_log_odds", lambda self, cosine, *_: cosine)
        assert cal.formula().fused is None
    cal.face_states = lambda unit: unit[:, :4]
    assert cal.formula().fused is None


def test_thresholds_rest_on_people_that_the_fit_has_not_seen(labelled):
    class Memoriser(Calibrator):
        def fit_formula(self, data, cosine):
            return {"seen": data.embeddings}

        def face_states(self, unit):
            return ((unit @ self.seen.T).amax(1, keepdim=True) > 0.9999).float()

        def pair_log_odds(self, cosine, first, second):
            return cosine - 0.1 * (first + second)[..., 0]

    table, pairs, same = labelled
    cal = Memoriser().fit(LabelledPairs.check(*labelled))
    unseen = torch.linalg.vecdot(*table[pairs[~same].T]).quantile(0.99)
    assert cal.threshold(0.01, log_odds=True) == pytest.approx(float(unseen), abs=0.01)


def test_parameters_and_submodules_are_saved(labelled, tmp_path):
    class Learned(Calibrator):
        def __init__(self):
            super().__init__()
            self.line, self.extra = nn.Linear(1, 1), nn.Parameter(torch.rand(()))

        def fit_formula(self, data, cosine):
            self.line.weight.fill_(1 / cosine.std())
            return {}

        def pair_log_odds(self, cosine, first, second):
            return self.line(cosine[..., None])[..., 0] + self.extra

    table = labelled[0]
    cal = Learned().fit(*labelled)
    cal.save(tmp_path / "learned")
    assert torch.equal(load(tmp_path / "learned")(table, table.flip(0)), cal(table, table.flip(0)))

    state = cal.state_dict()
    del state["line.bias"]
    storage.write(tmp_path / "learned", "learned", state)
    with pytest.raises(InputError, match=r"lacks 'line\.bias'"):
        load(tmp_path / "learned")
    del METHODS["learned"]
    with pytest.raises(InputError, match="Import the module that defines it"):
        load(tmp_path / "learned")


def test_a_built_in_name_cannot_be_taken():
    with pytest.raises(TypeError, match="built-in"):
        type("Baseline", (Calibrator,), {})


def test_tensors_that_no_longer_fit_never_reach_a_kernel(labelled):
    cal = FairCal(4).fit(*labelled)
    cal.cells = cal.cells[:, :1]
    with pytest.raises(InputError, match="must have shape"):
        cal.warm_up()
