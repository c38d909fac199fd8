"""A face model together with its preprocessing."""

import copy
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.devices import without_tf32
from ..core.errors import InputError
from ..core.files import StrPath
from ..core.origin import Origin
from .detectors.base import Detector
from .detectors.mtcnn import Mtcnn
from .detectors.scrfd import Scrfd
from .images.decoding import check_range, out_of_range
from .images.samples import drawn_face, real_faces
from .locating import MODEL_FILES, detector_name, locate_detector, locate_model
from .preprocess import Stated, resolve_preprocess
from .runtimes.cores import on_each_core
from .runtimes.outputs import Output, embeddings_in
from .runtimes.tuning import Runner, fastest_runner, model_dtype, plain_runner
from .weights import BACKBONES, DEFAULT_BACKBONE, find_weights

if TYPE_CHECKING:
    from onnx import ModelProto

_TUNING = threading.Lock()  # tracing a model patches torch, so only one thread may at a time


class Backbone(nn.Module):
    """A face model: RGB crops `[B, 3, H, W]` in 0..255 to unit-length embeddings `[B, width]`.

    Use `embed` to start from whole photos, and `.to(device)` to choose where the work runs.

    Args:
        model: A name from `BACKBONES`, an `nn.Module`, an `ExportedProgram`, the path of an .onnx
            or .pt2 file, or an insightface `FaceAnalysis`, `ArcFaceONNX` or pack folder. A module
            is copied as it is now and runs in eval mode; yours is left as it was.
        preprocess: Required for your own model: a preset (`"arcface"`, `"facenet"`, `"sface"`), a
            `Preprocess`, or a dict of its fields.
        size, mean, std, channels, align: The fields of `Preprocess`, in place of a preset or
            as changes to one.
        output: The key, name or position of the `[B, D]` embeddings, for a model with several
            outputs. A dict needs it; a tuple or an ONNX graph gives its first by default.
        weights: For a named model, its file or a folder that holds it. By default the folder
            `$FAIRCAL_WEIGHTS` or `~/.cache/faircal`, into which it is downloaded on first use.
        detector: `"mtcnn"`, your own `Detector`, or with insightface `"scrfd"` or the path of an
            SCRFD model. By default MTCNN, or a pack's own detector.
        precision: `"auto"` runs the model in 16 bits where the hardware has them and the
            model's embeddings of a real face hold; `"float32"` never does.
        tune: False runs the model as it is. For a few photos that is quicker than building a
            faster copy on the first call.

    Attributes:
        origin: The model's identity, which embeddings and calibrators record.
        width: The length of an embedding.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 28, stride=28), nn.Flatten())
        >>> Backbone(model, preprocess="arcface")(255 * torch.rand(2, 3, 112, 112)).shape
        torch.Size([2, 128])
    """

    model: Any  # the user's module, or an `OnnxModel`
    mean: Tensor
    std: Tensor
    _built: dict[str, Any]  # the detector and the tuned model, for the present device

    def __init__(
        self,
        model: Any = DEFAULT_BACKBONE,
        *,
        preprocess: Stated = None,
        size: int | Sequence[int] | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        channels: str | None = None,
        align: str | None = None,
        output: Output = None,
        weights: StrPath | None = None,
        detector: StrPath | Detector | None = None,
        precision: str = "auto",
        tune: bool = True,
    ) -> None:
        super().__init__()
        if precision not in ("auto", "float32"):
            raise InputError(f"precision must be 'auto' or 'float32', not {precision!r}")
        self.precision, self.output, self.tune = precision, output, tune
        self.name, source, pick, known, pack_detector = locate_model(model, output, weights)
        self.preprocess = resolve_preprocess(
            preprocess, known, size=size, mean=mean, std=std, channels=channels, align=align
        )
        # In a list, or a detector that is a module would become a part of this one.
        self._detector = [locate_detector(pack_detector if detector is None else detector, weights)]
        for name in ("mean", "std"):
            values = torch.tensor(getattr(self.preprocess, name), dtype=torch.float32)
            self.register_buffer(name, values.view(3, 1, 1), persistent=False)

        self._is_onnx = not isinstance(source, nn.Module)
        self._pick = None if self._is_onnx else pick  # an `OnnxModel` has only the one output
        if isinstance(source, nn.Module):
            self.model = source.requires_grad_(False)
        else:
            from .runtimes.onnx_model import OnnxModel

            face = drawn_face(self.preprocess.shape)
            samples = self._scale(torch.cat([face, face.flip(1, 2)]))
            self.model = OnnxModel(source, samples, pick, tf32=precision == "auto")
        weight = next(chain(self.model.parameters(), self.model.buffers()), self.mean)
        self.mean, self.std = self.mean.to(weight.device), self.std.to(weight.device)
        self.eval()
        self._identify()
        self.register_load_state_dict_post_hook(Backbone._identify)

    @classmethod
    def from_origin(cls, origin: Origin, weights: StrPath | None = None, **options: Any) -> Self:
        """Rebuild the backbone that `origin` records from its file, and check that it is the same.

        `weights` is the model's file or its folder; `options` are those of `Backbone`.
        """
        preprocess = dict(origin.preprocess)
        recorded = preprocess.pop("detector", None)
        options.setdefault("output", preprocess.pop("output", None))
        # The record comes from a file: it may choose between detectors, but not name a path.
        detector = options.get("detector") or ("scrfd" if recorded == "scrfd" else None)
        options["detector"] = locate_detector(detector, weights)
        if origin.backbone in BACKBONES:
            backbone = cls(origin.backbone, preprocess=preprocess, weights=weights, **options)
        else:
            path = find_weights([Path(origin.backbone).name], weights)
            if path is None or path.suffix.lower() not in MODEL_FILES:
                raise InputError(
                    f"the backbone {origin.backbone!r} is your own model. Pass its .onnx or .pt2 "
                    "file as --weights, or build the Backbone in Python."
                )
            backbone = cls(path, preprocess=preprocess, **options)
        origin.require_same(backbone.origin)
        return backbone

    @property
    def device(self) -> torch.device:
        """Where the work runs."""
        return self.mean.device

    @property
    def runtime(self) -> str:
        """What runs the model on this device, such as `"torch bfloat16"` or `"onnxruntime"`."""
        return self._runner().name

    def forward(self, crops: Tensor) -> Tensor:
        """Embed ready crops. Those of another size are resized.

        Crops that are not in 0..255 raise on the CPU, and give NaN on a GPU, where a check
        would stall the stream. Gradients reach the crops through a PyTorch model.
        """
        crops = torch.as_tensor(crops)
        if crops.ndim != 4 or crops.shape[1] != 3:
            raise InputError(f"crops must have the shape [B, 3, H, W], not {list(crops.shape)}")
        traced = torch.compiler.is_compiling()
        if self._is_onnx and torch.compiler.is_exporting():
            raise InputError("torch.export cannot enter an ONNX model; use `faircal export`")
        checked = crops.is_floating_point() and not traced
        if checked and crops.is_cpu:
            check_range(crops)
        crops = crops.to(self.device, torch.float32)
        wrong = out_of_range(crops) if checked else None
        if crops.shape[2:] != self.preprocess.shape:
            crops = F.interpolate(crops, self.preprocess.shape, mode="bilinear", antialias=True)
        if traced and self._is_onnx:
            # Not as a decorator, which would add seconds to every start by importing the compiler.
            embeddings = torch.compiler.disable(self.embed_crops)(crops)
        elif traced or (crops.requires_grad and not self._is_onnx):
            embeddings = self._embed_untuned(crops)
        else:
            embeddings = self.embed_crops(crops)
        return embeddings if wrong is None else embeddings.masked_fill(wrong[:, None], torch.nan)

    @torch.no_grad()
    def embed_crops(self, crops: Tensor) -> Tensor:
        """`forward` on the tuned path, unchecked: float32 crops of the right size and device."""
        if not len(crops):
            return crops.new_empty(0, self.width)
        return self._runner().run(self._scale(crops))

    def detector(self) -> Detector:
        """The face detector, on this backbone's device."""
        (located,) = self._detector
        if callable(located):
            return located
        if "detector" not in self._built:
            made = Scrfd(located, self.device) if located else Mtcnn(self.device, self.tune)
            self._built["detector"] = made
        return self._built["detector"]

    def to_onnx(self) -> "ModelProto":
        """`forward` in float32 as ONNX, from `crops` to `embeddings`, for any batch size."""
        from .runtimes.onnx_export import trace_to_onnx, with_preprocessing

        if not self._is_onnx:
            plain = copy.deepcopy(self, {id(self._detector): [None]}).to("cpu", torch.float32)
            crops = drawn_face(self.preprocess.shape).repeat(2, 1, 1, 1)
            return trace_to_onnx(plain, {"crops": crops}, ["embeddings"])
        if self.model.any_batch is None:
            raise InputError(
                f"{self.name} only works on batches of {self.model.batch_size}. "
                "Export it again from its source with a dynamic batch axis."
            )
        return with_preprocessing(self.model.any_batch, self.preprocess, self.width)

    def train(self, mode: bool = True) -> Self:
        """A backbone stays in eval mode, even inside a module that is being trained."""
        return super().train(False)

    def extra_repr(self) -> str:
        return f"{self.name!r}, width={self.width}, {self.preprocess}"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_built": {}}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        mean, std, before = self.mean, self.std, (self.device, model_dtype(self.model))
        super()._apply(fn, recurse)
        self.mean, self.std = mean.to(self.device), std.to(self.device)  # never rounded by half()
        if before != (self.device, model_dtype(self.model)):
            self._built = {}
        return self

    def _scale(self, crops: Tensor) -> Tensor:
        if self.preprocess.channels == "bgr":
            crops = crops.flip(1)
        return ((crops - self.mean) / self.std).contiguous()

    def _embed(self, model: nn.Module, pixels: Tensor) -> Tensor:
        """Unit embeddings from the model or a tuned copy of it, and its input."""
        exact = without_tf32 if pixels.is_cuda and self.precision == "float32" else nullcontext
        with torch.autocast(pixels.device.type, enabled=False), exact():
            result = model(pixels)
        return F.normalize(embeddings_in(result, self._pick, pixels.shape[0]).float(), dim=1)

    def _embed_untuned(self, crops: Tensor) -> Tensor:
        pixels = self._scale(crops).to(model_dtype(self.model))
        # Only the fingerprint takes this route with an ONNX model, and needs no CUDA provider.
        return self._embed(self.model, pixels.cpu() if self._is_onnx else pixels)

    @torch.no_grad()
    def _identify(self, *_: object) -> None:
        """Take the model's fingerprint, which also shows that it runs."""
        self._built = {}
        face = drawn_face(self.preprocess.shape).to(self.device)
        try:
            if face.is_cpu:  # the order of a sum, and so its rounding, depends on the threads
                ((fingerprint,),) = on_each_core(self._embed_untuned, [face])
            else:
                (fingerprint,) = self._embed_untuned(face)
        except (AssertionError, RuntimeError, TypeError) as error:
            cause = f"{self.name} failed on an input of {list(face.shape)}: {error}"
            raise InputError(cause) from error
        if not fingerprint.norm() > 0.5:
            raise InputError(f"{self.name} gives NaN or zero embeddings; check its weights")
        self.width = len(fingerprint)
        settings = self.preprocess.as_dict() | {"detector": detector_name(*self._detector)}
        if self.output is not None:
            settings["output"] = self.output
        self.origin = Origin(self.name, settings, [round(x, 6) for x in fingerprint.tolist()])

    def _runner(self) -> Runner:
        if "runner" not in self._built:
            with _TUNING, torch.inference_mode(False), torch.no_grad():
                self._built["runner"] = self._built.get("runner") or self._tune()
        return self._built["runner"]

    def _tune(self) -> Runner:
        if not self.tune:
            return plain_runner(self.model, self._embed, self.device)
        drawn, real = drawn_face(self.preprocess.shape), real_faces(self.preprocess.shape)
        faces = drawn if real is None else torch.cat([drawn, real])
        reduce = self.precision == "auto" and real is not None
        samples = self._scale(faces.to(self.device))
        with torch.autocast(self.device.type, enabled=False):
            return fastest_runner(self.model, self._embed, samples, reduce)
