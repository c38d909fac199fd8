"""JPEG files to embeddings, beside facenet-pytorch and insightface."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from faircal_torch.core.checkpoints import load_checkpoint
from faircal_torch.faces import Backbone, embed, find_photos, open_session
from faircal_torch.faces.cutting import cut_faces
from faircal_torch.faces.images.decoding import image_pixels
from faircal_torch.faces.runtimes.onnx_graphs import INPUT

from .harness import Options, Row, race
from .iresnet import write_iresnet

Embedder = Callable[[list[Path]], Tensor]


def rows(options: Options) -> Iterator[Row]:
    if options.lfw is None or options.weights is None:
        return
    folder = options.lfw / "images"
    photos = [folder / name for name in find_photos(folder)]
    if options.device.type == "cuda":
        photos *= 4
    elif not options.full:
        photos = photos[::4][:128]
    sface = Backbone("sface", weights=options.weights).to(options.device)
    (seconds,), _ = race(lambda: embed(sface, photos, progress=False), rounds=3)
    yield Row("embed, SFace, JPEG photos with detection", seconds, len(photos), note=sface.runtime)
    yield facenet_row(photos, options)
    with TemporaryDirectory() as scratch:
        paths, crops = save_crops(sface, photos, Path(scratch))
        file = write_iresnet(Path(scratch, "r50.onnx"), (crops[:32] - 127.5) / 127.5)
        resnet = Backbone(file, preprocess="arcface").to(options.device)
        facenet = Backbone("facenet-webface", weights=options.weights)
        for name, backbone in [("SFace", sface), ("ResNet-50", resnet)]:
            yield onnx_row(name, backbone, paths, Path(scratch))
        if options.device.type == "cpu":
            for name, backbone in [("SFace", sface), ("ResNet-50", resnet), ("FaceNet", facenet)]:
                yield one_crop_row(name, backbone, crops[:1])
    for name in ("sface", "facenet-webface"):
        yield start_up_row(name, photos[:2], options)


def facenet_row(photos: list[Path], options: Options) -> Row:
    backbone = Backbone("facenet-webface", weights=options.weights).to(options.device)
    peer = facenet_pytorch_peer(options.weights / "facenet-webface.pt", options.device)
    (seconds, peer_seconds), (ours, theirs) = race(
        lambda: embed(backbone, photos, progress=False).embeddings, lambda: peer(photos), rounds=3
    )
    # The two detectors place their boxes a pixel or two apart, so the crops are not identical.
    cosines = F.cosine_similarity(ours, theirs)
    assert cosines.median() > 0.95 and cosines.min() > 0.7, "the peer embedded other faces"
    note = f"{backbone.runtime}; median cosine to the peer {cosines.median():.3f}"
    work = "embed, FaceNet, JPEG photos with detection"
    return Row(work, seconds, len(photos), "batched facenet-pytorch", peer_seconds, note)


def facenet_pytorch_peer(weights: Path, device: torch.device) -> Embedder:
    """The library as its guide uses it, in batches, with the files decoded by a thread pool."""
    from facenet_pytorch import MTCNN, InceptionResnetV1

    with patch("torch.load", load_checkpoint):  # torch refuses the old format of MTCNN's files
        detector = MTCNN(margin=14, selection_method="center_weighted_size", device=device)
    model = InceptionResnetV1().eval()
    model.load_state_dict(load_checkpoint(weights), strict=False)
    model.to(device)
    batch_size = 16 if device.type == "cpu" else 128

    @torch.inference_mode()
    def run(photos: list[Path]) -> Tensor:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            images = pool.map(lambda path: Image.open(path).convert("RGB"), photos)
            parts = []
            while batch := list(islice(images, batch_size)):
                parts.append(model(torch.stack(detector(batch)).to(device)))
        return torch.cat(parts).cpu()

    return run


def onnx_row(name: str, backbone: Backbone, crops: list[Path], folder: Path) -> Row:
    def run() -> Tensor:
        return embed(backbone, crops, detect=False, progress=False).embeddings

    work = f"embed, {name} (ONNX), aligned JPEG crops"
    if find_spec("insightface") is None:
        return Row(work, race(run, rounds=3)[0][0], len(crops), note="needs insightface")
    peer = insightface_peer(backbone, folder)
    (seconds, peer_seconds), (ours, theirs) = race(run, lambda: peer(crops), rounds=3)
    cosine = F.cosine_similarity(ours, theirs).min()
    # nvJPEG and libjpeg round differently.
    assert cosine > (0.999 if backbone.device.type == "cpu" else 0.99), "the peer disagrees"
    note = f"{backbone.runtime}; lowest cosine to the peer's float32 {cosine:.5f}"
    return Row(work, seconds, len(crops), "insightface get_feat, batched", peer_seconds, note)


def one_crop_row(name: str, backbone: Backbone, crop: Tensor) -> Row:
    crop = F.interpolate(crop, backbone.preprocess.shape)
    pixels = (crop - backbone.mean) / backbone.std
    if backbone.name.startswith("facenet"):
        bare = partial(backbone.model, pixels)
    else:
        bare = partial(bare_session(backbone).run, None, {INPUT: pixels.numpy()})
    with torch.inference_mode():
        runners = partial(backbone, crop), bare
        (seconds, peer_seconds), _ = race(*runners, rounds=15, clock=time.process_time)
    return Row(f"One crop, {name}, CPU time", seconds, 1, "the bare model", peer_seconds)


def start_up_row(name: str, photos: list[Path], options: Options) -> Row:
    def python(*arguments: object) -> Callable[[], object]:
        return partial(subprocess.run, [sys.executable, *map(str, arguments)], capture_output=True)

    model = ["--backbone", name, "--weights", options.weights, "--device", options.device]
    verify = python("-m", "faircal_torch", "verify", *photos, *model)
    (seconds, peer_seconds), (done, _) = race(verify, python("-c", "import torch"), rounds=3)
    assert b"decision" in done.stdout, done.stderr.decode()
    note = f"{seconds - peer_seconds:.2f} s more"
    return Row(f"faircal verify, {name}", seconds, None, "import torch", peer_seconds, note)


def save_crops(backbone: Backbone, photos: list[Path], folder: Path) -> tuple[list[Path], Tensor]:
    """The photos' aligned faces, as JPEG files and as one tensor."""
    pixels = [image_pixels(Image.open(photo)).to(backbone.device) for photo in photos]
    crops = cut_faces(backbone, pixels, detect=True).crops.round().cpu()
    paths = [folder / f"{row}.jpg" for row in range(len(crops))]
    for crop, path in zip(crops, paths, strict=True):
        Image.fromarray(crop.byte().permute(1, 2, 0).numpy()).save(path, quality=95)
    return paths, crops


def bare_session(backbone: Backbone) -> Any:
    """onnxruntime at its best: on a graph with a free batch size and float32 weights."""
    content = backbone.model.any_batch.SerializeToString()
    return open_session(content, backbone.device, fold_weights=True)


def insightface_peer(backbone: Backbone, folder: Path) -> Embedder:
    import cv2
    import onnx
    from insightface.model_zoo import ArcFaceONNX

    path = str(folder / "peer.onnx")
    onnx.save(backbone.model.any_batch, path)
    model = ArcFaceONNX(path, bare_session(backbone))
    model.input_mean, model.input_std = backbone.preprocess.mean[0], backbone.preprocess.std[0]
    size = 8 if backbone.device.type == "cpu" else 64

    def run(crops: list[Path]) -> Tensor:
        batches = (crops[start : start + size] for start in range(0, len(crops), size))
        parts = [model.get_feat([cv2.imread(str(path)) for path in batch]) for batch in batches]
        return torch.from_numpy(np.concatenate(parts))

    return run
