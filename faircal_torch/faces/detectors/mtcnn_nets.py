"""The three networks of MTCNN (Zhang, Zhang, Li and Qiao 2016), on facenet-pytorch's weights.

Only that package's weight files are read: importing it takes longer than verifying a pair.
"""

from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.checkpoints import load_checkpoint
from ...core.errors import SetupError

# The window of the max-pooling after each convolution, or 0 for none.
_POOLS = {"pnet": (2, 0, 0), "rnet": (3, 3, 0), "onet": (3, 3, 2, 0)}

Network = Callable[[Tensor], Tensor]


class Net:
    """Patches `[B, 3, H, W]` to a face's log-odds, four box offsets and, for onet, ten landmarks.

    pnet slides over an image and gives `[B, 5, h, w]`; rnet gives `[B, 5]` and onet `[B, 15]`.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        spec = find_spec("facenet_pytorch")
        if spec is None or spec.origin is None:
            cause = ModuleNotFoundError("No module named 'facenet_pytorch'", name="facenet_pytorch")
            raise SetupError("face detection needs `pip install facenet-pytorch==2.5.3`") from cause
        path = Path(spec.origin).parent / "data" / f"{name}.pt"
        state = {key: value.to(device) for key, value in load_checkpoint(path).items()}

        def parts(kind: str, number: int) -> tuple[Tensor, Tensor, Tensor]:
            weight = state[f"{kind}{number}.weight"]
            if weight.ndim == 4:
                weight = weight.contiguous(memory_format=torch.channels_last)
            return weight, state[f"{kind}{number}.bias"], state[f"prelu{number}.weight"]

        # Each layer is its weight, its bias and its PReLU's slopes.
        pools = _POOLS[name]
        self.convolutions = [(*parts("conv", at), pool) for at, pool in enumerate(pools, start=1)]
        self.dense = None if name == "pnet" else parts("dense", len(pools) + 1)

        # The heads become one layer, and the two class scores their difference.
        def joined(part: str) -> Tensor:
            classes, *others = [state[key] for key in sorted(state) if "_" in key and part in key]
            return torch.cat([classes[1:] - classes[:1], *others])

        self.head = joined("weight"), joined("bias")

    def __call__(self, x: Tensor) -> Tensor:
        for weight, bias, slopes, pool in self.convolutions:
            x = F.prelu(F.conv2d(x, weight, bias), slopes)
            if pool:
                x = F.max_pool2d(x, pool, 2, ceil_mode=True)
        if self.dense is None:
            return F.conv2d(x, *self.head)
        weight, bias, slopes = self.dense
        x = F.linear(x.permute(0, 3, 2, 1).flatten(1), weight, bias)
        return F.linear(F.prelu(x, slopes), *self.head)


class FusedNet:
    """A `Net` on the CPU, in numba. Rows need no chunks of one size to keep their bits."""

    def __init__(self, net: Net) -> None:
        from ...kernels.cpu.pooled import apply_layer, make_layer

        layers = [(w.permute(0, 2, 3, 1), b, s, pool) for w, b, s, pool in net.convolutions]
        if net.dense:  # which is a convolution over all of what is left
            weight, bias, slopes = net.dense
            layers.append((weight.view(len(weight), 3, 3, -1).transpose(1, 2), bias, slopes, 0))
        weight, bias = net.head
        layers.append((weight.view(len(weight), 1, 1, -1), bias, torch.ones_like(bias), 0))
        self.layers = [make_layer(w.numpy(), b.numpy(), s.numpy(), p) for w, b, s, p in layers]
        self.apply, self.slides = apply_layer, net.dense is None

    def __call__(self, x: Tensor) -> Tensor:
        values = x.permute(0, 2, 3, 1).contiguous().numpy()
        for layer in self.layers:
            values = self.apply(layer, values)
        out = torch.from_numpy(values).permute(0, 3, 1, 2)
        return out if self.slides else out.flatten(1)


def fuse(nets: list[Net]) -> list[Network] | None:
    """The networks in numba; None if its kernel does not work on this machine."""
    with suppress(Exception):
        fused: list[Network] = [*map(FusedNet, nets)]
        fused[0](torch.zeros(1, 3, 12, 12, dtype=torch.float32, device="cpu"))
        return fused
    return None
