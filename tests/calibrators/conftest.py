from functools import partial

import pytest

from faircal_torch import Baseline, CohortCal, FairCal
from faircal_torch.synthetic import synthetic_faces, synthetic_pairs

MAKERS = {
    "baseline": Baseline,
    "beta": partial(FairCal, 8, shrinkage=0.2),
    "isotonic": partial(FairCal, 8, map="isotonic", shrinkage=0.2),
    "binning": partial(FairCal, 8, map="binning", shrinkage=0.2),
    "cohortcal": CohortCal,
}


@pytest.fixture(scope="session")
def labelled():
    """Embeddings, pairs and labels of 300 synthetic people."""
    faces = synthetic_faces(n_people=300, photos=4, width=40)
    pairs, same, _ = synthetic_pairs(faces, impostors=20_000)
    return faces.embeddings, pairs, same


@pytest.fixture(scope="session", params=MAKERS)
def fitted(request, labelled):
    """Each kind of calibrator. It is shared: copy it before changing it."""
    return MAKERS[request.param]().fit(*labelled)
