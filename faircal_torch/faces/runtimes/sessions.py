"""onnxruntime sessions that run where they were asked to, and send nothing anywhere."""

import os
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

import torch

from ...core.devices import select_cuda_device
from ...core.errors import SetupError

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

# onnxruntime reads this once, when it is first imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

REPAIR = (
    "The CPU and GPU builds of onnxruntime overwrite each other, and insightface brings in the CPU "
    "one. Run `pip uninstall -y onnxruntime onnxruntime-gpu && pip install "
    "'onnxruntime-gpu[cuda,cudnn]'`"
)


def open_session(
    model: bytes | str | os.PathLike[str],
    device: str | torch.device = "cpu",
    *,
    threads: int | None = None,
    fold_weights: bool = False,
    tf32: bool = True,
) -> "InferenceSession":
    """Open a serialised ONNX model, or its file, on `device`.

    onnxruntime would fall back to the CPU with a warning at most. Here that is a `SetupError`.
    `threads` serve one run, by default as many as torch has. `fold_weights` dequantises stored
    weights once instead of on every run. `tf32` lets a GPU round float32 factors to 11 bits.
    """
    import onnxruntime as ort

    ort.disable_telemetry_events()  # in case the program imported it before this module
    device = torch.device(device)
    options = ort.SessionOptions()
    options.log_severity_level = 4  # errors arrive as exceptions
    options.intra_op_num_threads = threads or torch.get_num_threads()
    # Between runs the cores belong to torch and to the decoders.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.disable_quant_qdq", str(int(fold_weights)))
    if device.type != "cuda":
        return ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=0)

    cuda = "CUDAExecutionProvider"
    if cuda not in ort.get_available_providers():
        raise SetupError(f"{device} was asked for, but this onnxruntime has no CUDA. {REPAIR}.")
    with redirect_stdout(sys.stderr):  # it prints its remarks
        ort.preload_dlls()
    settings: dict[str, Any] = {
        "device_id": torch.cuda.current_device() if device.index is None else device.index,
        "cudnn_conv_algo_search": "HEURISTIC",  # no timing runs, so one result on every run
        "arena_extend_strategy": "kSameAsRequested",  # torch needs the rest of the memory
        "use_tf32": int(tf32),
    }
    fix = (
        f"Install 'onnxruntime-gpu[cuda,cudnn]', built for CUDA {torch.version.cuda} as torch is "
        "and for this GPU (see onnxruntime.ai/docs/install), or use the device cpu."
    )
    try:
        with select_cuda_device(device):
            session = ort.InferenceSession(model, options, [(cuda, settings)], enable_fallback=0)
    except Exception as error:  # onnxruntime's errors share no base class
        raise SetupError(f"onnxruntime could not start on {device}: {error}\n{fix}") from error
    if cuda not in session.get_providers():
        raise SetupError(f"{device} was asked for, but onnxruntime fell back to the CPU. {fix}")
    return session
