"""FaceNet's Inception-ResNet-v1 (Szegedy et al. 2017), with the layer names of its weights files.

Importing facenet-pytorch's class would bring in torchvision and torch's compiler: seconds on every
start.
"""

from collections import OrderedDict
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.checkpoints import load_checkpoint
from ..core.errors import InputError
from .runtimes.torch_model import Uninitialised

Kernel = int | tuple[int, int]
EPSILON = 1e-3  # of every batch norm


def load_facenet(path: Path) -> nn.Module:
    """FaceNet with the weights in `path`, less its classifier."""
    with Uninitialised():
        model = FaceNet()
    state = load_checkpoint(path)
    try:
        state = {key: value for key, value in state.items() if not key.startswith("logits.")}
        model.load_state_dict(state, assign=True)
    except (AttributeError, RuntimeError) as error:
        raise InputError(
            f"{path} is not a whole state dict of facenet-pytorch's InceptionResnetV1"
        ) from error
    return model.float()


class FaceNet(nn.Module):
    """Scaled crops `[B, 3, 160, 160]` to unit embeddings `[B, 512]`. Layers run in their order."""

    def __init__(self) -> None:
        super().__init__()
        self.conv2d_1a = _unit(3, 32, 3, stride=2, padded=False)
        self.conv2d_2a = _unit(32, 32, 3, padded=False)
        self.conv2d_2b = _unit(32, 64, 3)
        self.maxpool_3a = nn.MaxPool2d(3, 2)
        self.conv2d_3b = _unit(64, 80, 1)
        self.conv2d_4a = _unit(80, 192, 3, padded=False)
        self.conv2d_4b = _unit(192, 256, 3, stride=2, padded=False)
        self.repeat_1 = nn.Sequential(*(_Residual(256, 32, 0.17, [3], [3, 3]) for _ in range(5)))
        self.mixed_6a = _Reduction(256, [384], [192, 192, 256])
        self.repeat_2 = nn.Sequential(
            *(_Residual(896, 128, 0.1, [(1, 7), (7, 1)]) for _ in range(10))
        )
        self.mixed_7a = _Reduction(896, [256, 384], [256, 256], [256, 256, 256])
        self.repeat_3 = nn.Sequential(
            *(_Residual(1792, 192, 0.2, [(1, 3), (3, 1)]) for _ in range(5))
        )
        self.block8 = _Residual(1792, 192, 1.0, [(1, 3), (3, 1)], relu=False)
        self.avgpool_1a = nn.AdaptiveAvgPool2d(1)
        self.flatten = nn.Flatten()
        self.last_linear = nn.Linear(1792, 512, bias=False)
        self.last_bn = nn.BatchNorm1d(512, EPSILON)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.children():
            x = layer(x)
        return F.normalize(x)


def _unit(given: int, made: int, kernel: Kernel, stride: int = 1, padded: bool = True) -> nn.Module:
    """A convolution from `given` to `made` channels, with its batch norm and ReLU."""
    height, width = (kernel, kernel) if isinstance(kernel, int) else kernel
    padding = (height // 2, width // 2) if padded else 0
    conv = nn.Conv2d(given, made, kernel, stride, padding, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(made, EPSILON), relu=nn.ReLU()))


class _Branches(nn.Module):
    """Lists of layers that run side by side, and whose channels are joined."""

    def __init__(self, branches: list[list[nn.Module]]) -> None:
        super().__init__()
        self.names = [f"branch{number}" for number in range(len(branches))]
        for name, layers in zip(self.names, branches, strict=True):
            self.add_module(name, nn.Sequential(*layers) if layers[1:] else layers[0])

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([getattr(self, name)(x) for name in self.names], 1)


class _Residual(_Branches):
    """Each branch narrows to `inner` channels, then has the kernels of one of `tails`, or none."""

    def __init__(
        self, channels: int, inner: int, scale: float, *tails: list[Kernel], relu: bool = True
    ) -> None:
        super().__init__(
            [
                [_unit(channels, inner, 1), *(_unit(inner, inner, kernel) for kernel in tail)]
                for tail in ([], *tails)
            ]
        )
        self.conv2d = nn.Conv2d(inner * len(self.names), channels, 1)
        self.scale, self.relu = scale, nn.ReLU() if relu else None

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv2d(super().forward(x)) * self.scale + x
        return self.relu(x) if self.relu else x


class _Reduction(_Branches):
    """Halves the image, by pooling and by one branch for each list of channel counts."""

    def __init__(self, channels: int, *widths: list[int]) -> None:
        branches = []
        for *steps, last in widths:
            given = [channels, *steps]
            layers = [_unit(given[at], made, 3 if at else 1) for at, made in enumerate(steps)]
            branches.append([*layers, _unit(given[-1], last, 3, stride=2, padded=False)])
        super().__init__([*branches, [nn.MaxPool2d(3, 2)]])
