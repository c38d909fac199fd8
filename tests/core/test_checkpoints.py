"""Both formats of `torch.save` are read, and neither can run code."""

import pickle
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch import nn

from faircal_torch import InputError
from faircal_torch.core.checkpoints import load_checkpoint


@pytest.fixture(params=["zip", "old"])
def save(request, tmp_path):
    def save(content):
        path = tmp_path / "saved.pt"
        torch.save(content, path, _use_new_zipfile_serialization=request.param == "zip")
        return path

    return save


def test_tensors_come_back_as_they_were(save):
    table = torch.arange(24.0).view(4, 6)
    content = {
        "state": nn.BatchNorm2d(3).state_dict(),
        "views": [table, table.T, table[1:, ::2], table[:0], torch.empty(0)],
        "types": [table.to(dtype) for dtype in (torch.bfloat16, torch.half, torch.bool)],
        "parameter": nn.Parameter(table),
    }
    torch.testing.assert_close(load_checkpoint(save(content)), content, rtol=0, atol=0)


def test_a_file_that_an_old_torch_wrote():
    if (spec := find_spec("facenet_pytorch")) is None:
        pytest.skip("facenet-pytorch is not installed")
    path = Path(spec.origin).parent / "data" / "onet.pt"
    assert not path.read_bytes().startswith(b"PK")
    expected = torch.load(path, weights_only=False)
    torch.testing.assert_close(load_checkpoint(path), expected, rtol=0, atol=0)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("nested", [False, True])
def test_a_file_cannot_run_code(save, tmp_path, nested):
    hostile = Calls(Path.touch, tmp_path / "touched")
    if nested:  # this function of torch's hands its bytes to a full unpickler
        hostile = Calls(torch.storage._load_from_bytes, pickle.dumps(hostile))
    bare = tmp_path / "bare.pt"
    bare.write_bytes(pickle.dumps(hostile))
    for path in (save({"weight": hostile}), bare):
        with pytest.raises(InputError, match="can run code"):
            load_checkpoint(path)
    assert not (tmp_path / "touched").exists()


def test_whole_modules_and_cut_files_are_refused(save):
    with pytest.raises(InputError, match="more than tensors"):
        load_checkpoint(save(nn.Linear(2, 2)))
    path = save({"weight": torch.ones(100)})
    whole = path.read_bytes()
    for length in (0, 20, len(whole) - 30):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match="damaged"):
            load_checkpoint(path)
