"""Under torchrun: `faircal search`, then a sharded gallery beside a whole one."""

import pytest
from torch.testing import assert_close

from faircal_torch import Gallery, InputError, load, read_faces
from faircal_torch.cli import main
from faircal_torch.data.long_run.distributed import join_processes

if __name__ == "__main__":
    assert main(["search", "cal.safetensors", "gallery.npz", "probes.npz", "-o", "two.csv"]) == 0
    cal = load("cal.safetensors")
    faces, probes = read_faces("gallery.npz"), read_faces("probes.npz")
    with join_processes() as processes:
        whole, sharded = Gallery(cal, faces), Gallery(cal, faces, sharded=True)
        assert len(sharded._shard._rows) <= len(faces) // 2 + 1
        for gallery in (whole, sharded):
            gallery.remove(faces.names[10:40:3])
            gallery.add(probes)
            gallery.add(faces.embeddings[[50, 51, 51]])  # byte-identical copies
        sharded.save("sharded.safetensors")
        for gallery in (sharded, Gallery.load("sharded.safetensors", sharded=True)):
            assert gallery.search(probes).names == whole.search(probes).names
            assert gallery.duplicates(0.2).names == whole.duplicates(0.2).names != []
            assert gallery.duplicates(k=1).names == whole.duplicates(k=1).names
            assert_close(gallery.threshold(0.2), whole.threshold(0.2), atol=1e-4, rtol=0)
        with pytest.raises(InputError, match="same probes"):
            sharded.search(probes.embeddings[processes.rank + 1, None])
