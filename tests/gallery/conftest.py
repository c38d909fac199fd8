import pytest

from faircal_torch import FairCal
from faircal_torch.synthetic import synthetic_faces


@pytest.fixture(scope="session")
def crowd():
    """A calibrator, then three photos `[people, 3, D]` of 2,400 other people, and their groups."""
    embeddings, people, groups = synthetic_faces(n_people=2800, photos=3, width=256)
    cal = FairCal(4, shrinkage=0.5).fit(embeddings[:1200], identities=people[:1200])
    return cal, embeddings[1200:].view(-1, 3, 256), groups[1200::3]
