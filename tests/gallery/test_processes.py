"""A `Gallery` in a spawned or forked process."""

import multiprocessing
import os
import pickle
import signal
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from faircal_torch import Gallery


def test_pickle_keeps_labels_and_name_counter(crowd):
    cal, photos, _ = crowd
    gallery = Gallery(cal, photos[:3, 0], identities=["ann", None, "bo"])
    gallery.remove("2")
    restored = pickle.loads(pickle.dumps(gallery))
    assert (restored.names, restored.identities) == (["0", "1"], ["ann", None])
    assert restored.add(photos[:1, 1]) == ["3"]
    assert len(gallery) == 2


def test_search_in_spawned_worker(crowd):
    cal, photos, _ = crowd
    gallery, probes = Gallery(cal, photos[:50, 0]), photos[:5, 1].numpy()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        hits = pool.submit(gallery.search, probes).result(timeout=120)
    assert hits.names == gallery.search(probes).names
    assert_close(hits.log_odds, gallery.search(probes).log_odds, atol=1e-3, rtol=0)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires fork")
def test_fork_while_other_threads_use_the_gallery(crowd, tmp_path):
    cal, photos, _ = crowd
    gallery, probes = Gallery(cal, photos[:1000, 0]), photos[:200, 1]
    stop = threading.Event()

    def search_repeatedly():
        while not stop.is_set():
            gallery.search(probes)

    def update_repeatedly():
        while not stop.is_set():
            gallery.remove(gallery.add(-probes[:1]))
            gallery.save(tmp_path / "gallery.safetensors")

    def search_in_child():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(30)
        assert gallery.search(probes[:100], k=1).names == expected_names

    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)  # so that this thread has an OpenMP team when it forks
    expected_names = gallery.search(probes[:100], k=1).names
    threads = [threading.Thread(target=x) for x in (search_repeatedly, update_repeatedly)]
    try:
        for thread in threads:
            thread.start()
        for _ in range(3):
            child = multiprocessing.get_context("fork").Process(target=search_in_child)
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                child.start()
            child.join()
            assert child.exitcode == 0
    finally:
        stop.set()
        for thread in threads:
            thread.join()
        torch.set_num_threads(thread_count)
