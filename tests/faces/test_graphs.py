import pytest
import torch

from faircal_torch.faces.runtimes.graphs import CALLS_BEFORE_RECORDING, Replayed

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("waits", [False, True])
def test_a_replay_gives_the_bits_of_a_plain_call(make_module, waits):
    """A function that waits for the GPU cannot be recorded, and runs as it is."""
    model = make_module().eval().cuda().requires_grad_(False)

    def function(pixels):
        return model(pixels) * (float(pixels.sum()) if waits else 2)

    replayed = Replayed(function)
    batches = torch.rand(CALLS_BEFORE_RECORDING + 2, 4, 3, 32, 32, device="cuda")
    with torch.inference_mode():
        results = [replayed(batch) for batch in batches]
    assert (replayed.recording is None) == waits
    assert all(map(torch.equal, results, map(function, batches)))
    assert torch.equal(replayed(batches[0]), results[0])
    assert torch.equal(replayed(batches[0, :3]), function(batches[0, :3]))
    assert torch.randn(9, device="cuda").isfinite().all()
