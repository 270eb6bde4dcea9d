"""The layers of well-known networks, worked out from the stages that their papers describe."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from kernelrank.core.records.problem import Problem
from kernelrank.ops.parse import parse_problem

Extents = tuple[int, ...]


@dataclass(frozen=True)
class Layer:
    """A convolution without its batch size, type or direction."""

    c: int
    k: int
    input: Extents
    filter: Extents
    stride: Extents
    pad: Extents
    dilation: Extents
    groups: int = 1

    def problem(self, op: str, dtype: str, layout: str, n: int) -> Problem:
        return parse_problem({"op": op, "dtype": dtype, "layout": layout, "n": n, **vars(self)})


class _Net:
    """Follows a tensor through a network, and records each convolution."""

    def __init__(self, channels: int, *extents: int) -> None:
        self.c, self.extents = channels, extents
        self.layers: list[Layer] = []

    def _per_axis(self, value: int | Extents) -> Extents:
        return (value,) * len(self.extents) if isinstance(value, int) else value

    def branch(
        self,
        k: int,
        size: int | Extents = 1,
        stride: int | Extents = 1,
        groups: int = 1,
        dilation: int = 1,
        pad: int | None = None,
    ) -> Layer:
        """A convolution whose output the network's trunk does not follow."""
        window = self._per_axis(size)
        padding = tuple(dilation * (f - 1) // 2 for f in window) if pad is None else self._per_axis(pad)
        layer = Layer(
            self.c, k, self.extents, window, self._per_axis(stride), padding, self._per_axis(dilation), groups
        )
        self.layers.append(layer)
        return layer

    def conv(self, k: int, size: int | Extents = 1, stride: int | Extents = 1, **more: int) -> "_Net":
        layer = self.branch(k, size, stride, **more)
        axes = zip(layer.input, layer.filter, layer.stride, layer.pad, layer.dilation, strict=True)
        self.c, self.extents = k, tuple((i + 2 * p - d * (f - 1) - 1) // s + 1 for i, f, s, p, d in axes)
        return self

    def depthwise(self, size: int, stride: int = 1) -> "_Net":
        return self.conv(self.c, size, stride, groups=self.c)

    def pool(self, padded: bool = True) -> "_Net":
        self.extents = tuple(max((extent + 1) // 2 - (not padded), 1) for extent in self.extents)
        return self

    def upsample(self) -> "_Net":
        self.extents = tuple(2 * extent for extent in self.extents)
        return self


def _resnet(size: Extents, width: int = 64, groups: int = 1, dilations: Extents = (1, 1, 1, 1)) -> _Net:
    """ResNet-50 v1.5, and through `width` and `groups` Wide ResNet and ResNeXt. Later blocks repeat the second."""
    net = _Net(3, *size).conv(64, 7, 2).pool()
    for stage, dilation in enumerate(dilations):
        stride = 2 if stage and dilation == 1 else 1
        net.branch(256 << stage, 1, stride)
        for step in (stride, 1):
            net.conv(width << stage).conv(width << stage, 3, step, groups=groups, dilation=dilation)
            net.conv(256 << stage)
    return net


def _resnet18(size: int) -> _Net:
    net = _Net(3, size, size)
    net = net.conv(64, 7, 2).pool() if size > 32 else net.conv(64, 3)
    net.conv(64, 3)
    for width in (128, 256, 512):
        net.branch(width, 1, 2)
        net.conv(width, 3, 2).conv(width, 3)
    return net


def _deeplab(size: int) -> _Net:
    net = _resnet((size, size), dilations=(1, 1, 2, 4))
    for rate in (12, 24, 36):
        net.branch(256, 3, dilation=rate)
    return net.conv(256).conv(256, 3).conv(21)


def _feature_pyramid(size: int) -> _Net:
    net = _resnet((size, math.ceil(size * 5 / 96) * 32))
    for channels in (2048, 1024, 512, 256):
        net.c = channels
        net.conv(256).conv(256, 3).conv(12).upsample()
    return net


def _vgg16(size: int) -> _Net:
    net = _Net(3, size, size)
    for width in (64, 128, 256, 512, 512):
        net.conv(width, 3).conv(width, 3).pool()
    return net


def _alexnet(size: int) -> _Net:
    net = _Net(3, size, size).conv(64, 11, 4, pad=2).pool(padded=False).conv(192, 5).pool(padded=False)
    return net.conv(384, 3).conv(256, 3).conv(256, 3)


def _densenet121(size: int) -> _Net:
    net = _Net(3, size, size).conv(64, 7, 2).pool()
    for stage, blocks in enumerate((6, 12, 24, 16)):
        for _ in range(blocks):
            grown = net.c + 32
            net.conv(128).conv(32, 3).c = grown
        if stage < 3:
            net.conv(net.c // 2).pool()
    return net


def _inception3(size: int) -> _Net:
    """The stem, and the factorised filters of each grid size."""
    net = _Net(3, size, size).conv(32, 3, 2, pad=0).conv(32, 3, pad=0).conv(64, 3)
    net.pool(padded=False).conv(80).conv(192, 3, pad=0).pool(padded=False)
    net.conv(48).conv(64, 5).conv(96, 3).conv(96, 3).c = 288
    net.conv(384, 3, 2, pad=0)
    for width in (128, 160, 192):
        net.c = 768
        net.conv(width).conv(width, (1, 7)).conv(width, (7, 1)).conv(192, (1, 7))
    net.conv(320, 3, 2, pad=0).c = 1280
    return net.conv(448).conv(384, 3).conv(384, (1, 3)).conv(384, (3, 1))


def _mobilenet1(size: int) -> _Net:
    net = _Net(3, size, size).conv(32, 3, 2).depthwise(3).conv(64)
    for width in (128, 256, 512, 1024):
        net.depthwise(3, 2).conv(width).depthwise(3).conv(width)
    return net


def _inverted_residuals(size: int, scale: float, stages: Sequence[tuple[int, int, int, int]]) -> _Net:
    """A stage is its expansion, channels, filter and stride."""

    def widened(channels: int) -> int:
        rounded = int(channels * scale + 4) // 8 * 8
        return rounded + 8 * (rounded < 0.9 * channels * scale)

    net = _Net(3, size, size).conv(widened(32), 3, 2).depthwise(3).conv(widened(16))
    for expansion, channels, window, stride in stages:
        for step in (stride, 1) if channels != 320 else (stride,):
            net.conv(net.c * expansion).depthwise(window, step).conv(widened(channels))
    return net.conv(widened(1280))


def _mobilenet3(size: int) -> _Net:
    """The large model. A block is its filter, expanded channels, output channels and stride."""
    net = _Net(3, size, size).conv(16, 3, 2).depthwise(3).conv(16)
    for window, expanded, channels, stride in (
        (3, 64, 24, 2), (3, 72, 24, 1), (5, 72, 40, 2), (5, 120, 40, 1), (3, 240, 80, 2), (3, 200, 80, 1),
        (3, 184, 80, 1), (3, 480, 112, 1), (3, 672, 112, 1), (5, 672, 160, 2), (5, 960, 160, 1),
    ):  # fmt: skip
        net.conv(expanded).depthwise(window, stride).conv(channels)
    return net.conv(960)


def _shufflenet2(size: int) -> _Net:
    net = _Net(3, size, size).conv(24, 3, 2).pool()
    for width in (116, 232, 464):
        net.branch(net.c, 3, 2, groups=net.c)
        net.conv(width // 2).depthwise(3, 2).conv(width // 2).depthwise(3).c = width
    return net.conv(1024)


def _squeezenet(size: int) -> _Net:
    net = _Net(3, size, size).conv(64, 3, 2, pad=0)
    for squeezes in ((16, 16), (32, 32), (48, 48, 64, 64)):
        net.pool(padded=False)
        for squeeze in squeezes:
            net.conv(squeeze).branch(4 * squeeze)
            net.conv(4 * squeeze, 3).c *= 2
    return net.conv(1000)


def _regnet(size: int, widths: Extents, group_width: int) -> _Net:
    net = _Net(3, size, size).conv(32, 3, 2)
    for width in widths:
        net.branch(width, 1, 2)
        for stride in (2, 1):
            net.conv(width).conv(width, 3, stride, groups=max(width // group_width, 1)).conv(width)
    return net


def _convnext(size: int, width: int) -> _Net:
    net = _Net(3, size, size)
    for stage in range(4):
        patch = 2 if stage else 4
        net.conv(width << stage, patch, patch, pad=0).depthwise(7).conv(4 * net.c).conv(width << stage)
    return net


def _replknet31b(size: int) -> _Net:
    net = _Net(3, size, size).conv(128, 3, 2).depthwise(3)
    for stage, window in enumerate((31, 29, 27, 13)):
        net.conv(128 << stage).depthwise(3, 2).depthwise(window).depthwise(5)
    return net


def _darknet53(size: int) -> _Net:
    net = _Net(3, size, size).conv(32, 3)
    for width in (64, 128, 256, 512, 1024):
        net.conv(width, 3, 2).conv(width // 2).conv(width, 3)
    return net.conv(255)


def _unet(net: _Net, widths: Extents, strided: bool) -> _Net:
    for level, width in enumerate(widths):
        if level:
            net = net.conv(net.c, 3, 2) if strided else net.pool()
        net.conv(width, 3).conv(width, 3)
    for width in reversed(widths[:-1]):
        net.upsample().c += width
        net.branch(width)
        net.conv(width, 3)
    return net


def _diffusion_decoder(size: int) -> _Net:
    net = _Net(4, size, size).conv(512, 3).conv(512, 3)
    for width in (512, 256, 128):
        net.upsample().conv(net.c, 3).conv(width, 3).conv(width, 3)
    return net.conv(3, 3)


def _r2plus1d(size: int) -> _Net:
    net = _Net(3, 16, size, size).conv(45, (1, 7, 7), (1, 2, 2)).conv(64, (3, 1, 1))
    for width, first in ((64, 1), (128, 2), (256, 2), (512, 2)):
        for stride in (first, 1):
            middle = 27 * net.c * width // (9 * net.c + 3 * width)
            net.conv(middle, (1, 3, 3), (1, stride, stride)).conv(width, (3, 1, 1), (stride, 1, 1))
    return net


def _wav2vec2(size: int) -> _Net:
    net = _Net(1, size).conv(512, 10, 5, pad=0)
    for window in (3, 3, 3, 3, 2, 2):
        net.conv(512, window, 2, pad=0)
    net.c = 768
    return net.conv(768, 128, groups=16, pad=64)


_MOBILENET2 = ((6, 24, 3, 2), (6, 32, 3, 2), (6, 64, 3, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 3, 1))
_EFFICIENTNET = ((6, 24, 3, 2), (6, 40, 5, 2), (6, 80, 3, 2), (6, 112, 5, 1), (6, 192, 5, 2), (6, 320, 3, 1))


# Each network's usual input size, and how to build it for a size.
_NETWORKS: dict[str, tuple[int, Callable[[int], _Net]]] = {
    "alexnet": (224, _alexnet),
    "vgg16": (224, _vgg16),
    "squeezenet": (224, _squeezenet),
    "resnet18": (224, _resnet18),
    "resnet18-cifar": (32, _resnet18),
    "resnet50": (224, lambda size: _resnet((size, size))),
    "wide-resnet50": (224, lambda size: _resnet((size, size), 128)),
    "resnext50-32x4d": (224, lambda size: _resnet((size, size), 128, 32)),
    "resnext101-32x8d": (224, lambda size: _resnet((size, size), 256, 32)),
    "densenet121": (224, _densenet121),
    "inception-v3": (299, _inception3),
    "mobilenet-v1": (224, _mobilenet1),
    "mobilenet-v2": (224, lambda size: _inverted_residuals(size, 1, _MOBILENET2)),
    "mobilenet-v3": (224, _mobilenet3),
    "shufflenet-v2": (224, _shufflenet2),
    "efficientnet-b0": (224, lambda size: _inverted_residuals(size, 1, _EFFICIENTNET)),
    "efficientnet-b2": (260, lambda size: _inverted_residuals(size, 1.1, _EFFICIENTNET)),
    "efficientnet-b4": (380, lambda size: _inverted_residuals(size, 1.4, _EFFICIENTNET)),
    "regnetx-400mf": (224, lambda size: _regnet(size, (32, 64, 160, 384), 16)),
    "regnetx-3.2gf": (224, lambda size: _regnet(size, (96, 192, 432, 1008), 48)),
    "regnety-8gf": (224, lambda size: _regnet(size, (168, 448, 896, 2016), 56)),
    "convnext-t": (224, lambda size: _convnext(size, 96)),
    "convnext-b": (224, lambda size: _convnext(size, 128)),
    "convnext-l": (384, lambda size: _convnext(size, 192)),
    "replknet-31b": (224, _replknet31b),
    "vit-b16": (224, lambda size: _Net(3, size, size).conv(768, 16, 16, pad=0)),
    "vit-l14": (336, lambda size: _Net(3, size, size).conv(1024, 14, 14, pad=0)),
    "yolov3": (416, _darknet53),
    "resnet50-fpn": (800, _feature_pyramid),
    "deeplab-v3": (513, _deeplab),
    "unet": (256, lambda size: _unet(_Net(3, size, size), (64, 128, 256, 512, 1024), strided=False)),
    "stable-diffusion-unet": (64, lambda size: _unet(_Net(4, size, size), (320, 640, 1280, 1280), True)),
    "stable-diffusion-decoder": (64, _diffusion_decoder),
    "unet-3d": (128, lambda size: _unet(_Net(1, size, size, size), (32, 64, 128, 256, 320), strided=True)),
    "r2plus1d-18": (112, _r2plus1d),
    "whisper-large": (3000, lambda size: _Net(80, size).conv(1280, 3).conv(1280, 3, 2)),
    "conformer-l": (400, lambda size: _Net(512, size).depthwise(31).conv(512).conv(1024)),
    "wav2vec2": (160_000, _wav2vec2),
}
NETWORKS = tuple(_NETWORKS)


@cache
def network_layers(name: str, size: int | None = None) -> tuple[Layer, ...]:
    """A network's distinct convolutions for inputs of `size`, by default its usual one."""
    usual, build = _NETWORKS[name]
    return tuple(dict.fromkeys(build(size or usual).layers))


def conv_layers() -> list[Layer]:
    """The distinct convolutions of all the networks."""
    return list(dict.fromkeys(layer for name in NETWORKS for layer in network_layers(name)))
