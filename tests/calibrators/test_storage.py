"""The calibrator file."""

import json
import math
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import normalize

from faircal_torch import FairCal, Gallery, InputError, load
from faircal_torch.calibrators import storage
from faircal_torch.synthetic import synthetic_faces

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def saved(labelled, tmp_path):
    FairCal(4).fit(*labelled).save(tmp_path / "cal.safetensors")
    return tmp_path / "cal.safetensors"


def test_round_trip(fitted, labelled, tmp_path):
    table, pairs, _ = labelled
    fitted.save(tmp_path / "cal.safetensors")
    again = load(tmp_path / "cal.safetensors")
    assert type(again) is type(fitted)
    assert again.summary() == fitted.summary()
    assert again.threshold(0.01) == fitted.threshold(0.01)
    assert torch.equal(again.score_pairs(table, pairs[:99]), fitted.score_pairs(table, pairs[:99]))


def test_the_file_holds_no_ones_embedding(fitted, labelled, tmp_path):
    table = labelled[0]
    fitted.save(tmp_path / "cal.safetensors")
    stored = load_file(tmp_path / "cal.safetensors").values()
    vectors = torch.cat([t.view(-1, t.shape[-1]) for t in stored if t.shape[-1] == table.shape[1]])
    assert (normalize(vectors) @ table.T).abs().max() < 0.95


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: b"image1,image2\n" * 9, "not a calibrator"),
        (lambda data: data[:-900] + bytes([data[-900] ^ 1]) + data[-899:], "damaged"),
        (lambda data: data.replace(b'"version":"3"', b'"version":"9"'), "version 9"),
    ],
)
def test_spoiled_files(saved, spoil, cause):
    saved.write_bytes(spoil(saved.read_bytes()))
    with pytest.raises(InputError, match=cause):
        load(saved)


def record(change):
    def spoil(state):
        changed = json.loads(bytes(state["_extra_state"].tolist()))
        change(changed)
        state["_extra_state"] = torch.tensor(list(json.dumps(changed).encode()), dtype=torch.uint8)

    return spoil


def refused(tmp_path, name, spoil):
    """By `load` and by `load_state_dict`, which leaves the module as it was."""
    cal = load(FIXTURES / f"{name}-v1.safetensors")
    state, before = ({n: x.clone() for n, x in cal.state_dict().items()} for _ in range(2))
    spoil(state)
    storage.write(tmp_path / "bad", cal.method, {n: x.contiguous() for n, x in state.items()})
    with pytest.raises(InputError, match=r"bad cannot be used: .*malformed"):
        load(tmp_path / "bad")
    with pytest.raises(InputError, match="malformed"):
        cal.load_state_dict(state, strict=False)
    assert all(torch.equal(x, before[n]) for n, x in cal.state_dict().items())


@pytest.mark.parametrize("name", ["faircal", "isotonic", "cohortcal"])
def test_every_tensor_is_checked(name, tmp_path):
    for key, tensor in load_file(FIXTURES / f"{name}-v1.safetensors").items():
        refused(tmp_path, name, lambda state, key=key: state.pop(key))
        changes = [tensor[None], tensor.new_ones(()), tensor[:-1], tensor * torch.nan]
        if tensor.ndim > 1 and key != "thresholds":
            changes += [tensor[..., :-1], tensor[..., :0], tensor.repeat_interleave(3, -1)]
        for changed in changes[: 9 if tensor.numel() else 2]:
            refused(tmp_path, name, lambda state, new={key: changed}: state.update(new))


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("isotonic", lambda state: state["cells"][0, 1].fill_(1e6)),
        ("isotonic", lambda state: state["cells"][0, 1].fill_(-1)),
        ("faircal", lambda state: state["cells"][0, 0].zero_()),
        ("faircal", lambda state: state["thresholds"][0].neg_()),
        ("faircal", lambda state: state["profile"].zero_()),
        ("cohortcal", lambda state: state["limits"].zero_()),
        ("faircal", lambda state: state["_extra_state"].fill_(ord("["))),
        ("faircal", record(lambda found: found.pop("facts"))),
        ("faircal", record(lambda found: found["facts"].update(width=512))),
        ("faircal", record(lambda found: found["facts"].update(width=16.0))),
        ("faircal", record(lambda found: found["facts"].update({"genuine share": 1}))),
        ("faircal", record(lambda found: found["settings"].update(map="isotonic"))),
        ("faircal", record(lambda found: found["settings"].update(seed=2**64))),
        ("faircal", record(lambda found: found["origin"].update(preprocess=3))),
        ("faircal", record(lambda found: found["origin"].update(fingerprint=[math.nan]))),
    ],
)
def test_values_that_no_fit_gives_are_refused(name, spoil, tmp_path):
    refused(tmp_path, name, spoil)


def test_the_file_is_for_its_owner_alone(saved):
    assert saved.stat().st_mode & 0o777 == 0o600


def test_other_safetensors_are_refused(tmp_path):
    save_file({"weight": torch.ones(3)}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="not a calibrator"):
        load(tmp_path / "model.safetensors")


def test_save_refuses_to_replace_a_gallery(saved, labelled, tmp_path):
    cal, path = load(saved), tmp_path / "gallery.safetensors"
    gallery = Gallery(cal)
    gallery.add(labelled[0][:3])
    gallery.save(path)
    expected = path.read_bytes()
    with pytest.raises(InputError, match=r"gallery\.safetensors"):
        cal.save(path)
    assert path.read_bytes() == expected
    cal.save(saved)  # a calibrator may be replaced


def test_a_failed_save_keeps_the_old_file(saved, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        storage.write(saved, "faircal", {"other": torch.ones(1)})
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("name", ["baseline", "faircal", "isotonic", "cohortcal"])
def test_files_of_format_1_open_whole(name):
    """These files were saved by the first release, from synthetic data. Never regenerate them."""
    recorded = json.loads((FIXTURES / "calibrators-v1.json").read_text())
    cal, expected = load(FIXTURES / f"{name}-v1.safetensors"), recorded[name]
    found = cal(recorded["z1"], recorded["z2"], log_odds=True)
    assert found.tolist() == pytest.approx(expected["log_odds"], abs=1e-3)
    assert cal.threshold(0.01, log_odds=True) == pytest.approx(expected["threshold"])
    assert cal.origin.backbone == "synthetic"
    assert "look like those" in str(cal.check_shift(synthetic_faces(400, 3, 16).embeddings))


def test_a_file_of_format_2_opens_whole():
    """It has kinds and a guard, and was made from synthetic data. Never regenerate it."""
    recorded = json.loads((FIXTURES / "calibrators-v2.json").read_text())
    cal = load(FIXTURES / "cohortcal-v2.safetensors")
    assert len(cal.kinds) > 2
    assert cal.guard.shape == (2, 17)
    found = cal(recorded["z1"], recorded["z2"], log_odds=True)
    assert found.tolist() == pytest.approx(recorded["log_odds"], abs=1e-3)
    assert cal.threshold(0.01, log_odds=True) == pytest.approx(recorded["threshold"])
