"""The commands that read and write only .npz files must not import polars."""

import subprocess
import sys

SCRIPT = """
import sys
from pathlib import Path

sys.modules["polars"] = None  # makes `import polars` raise ModuleNotFoundError

import pytest

from faircal_torch import Faces, read_faces, write_faces
from faircal_torch.cli import main
from faircal_torch.synthetic import synthetic_faces

embeddings, identities, _ = synthetic_faces(n_people=30, width=16)
names = [f"{identity}/{row}.jpg" for row, identity in enumerate(identities.tolist())]
write_faces(Faces(embeddings, names), "faces.npz")
assert read_faces("faces.npz").names == names
assert main(["fit", "faces.npz", "--method=baseline", "--device=cpu", "-o", "cal.safetensors"]) == 0

import faircal_torch.data.long_run.embedding  # what `embed` imports
import faircal_torch.verifier  # what `verify` imports

Path("faces.csv").write_text("name,e0,e1\\na,0.6,0.8")
with pytest.raises(ModuleNotFoundError, match="polars"):
    read_faces("faces.csv")
"""


def test_npz_files_and_fit_work_without_polars(tmp_path, request):
    script = f"import sys; sys.path.insert(0, {str(request.config.rootpath)!r})\n{SCRIPT}"
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
