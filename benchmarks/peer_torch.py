"""The papers' networks in tuned PyTorch: peer_torch.py WORK BATCH STEPS PRECISION [plain]

It prints images per second, GFLOP per image, and the GFLOP/s of the fastest large matrix product.
Tuned is channels-last with a fused optimiser; on a GPU it is also compiled, in one CUDA graph.
(On a CPU, compiling is slower.) Plain is float32, with every default.
Batches wait on the device, unaugmented, which favours the peer.
"""

import itertools
import sys
import time
from collections.abc import Callable

import torch
import torchvision
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def conv(inputs: int, outputs: int, stride: int = 1, bias: bool = True) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=bias)


def relu() -> nn.Module:
    return nn.ReLU(inplace=True)


def perceptron(widths: tuple[int, ...], dropout: float) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for pair in itertools.pairwise(widths):
        layers += [nn.Linear(*pair), relu(), nn.Dropout(dropout)]
    return [*layers, nn.Linear(widths[-1], 10)]


class Residual(nn.Module):
    def __init__(self, shortcut: nn.Module, *body: nn.Module) -> None:
        super().__init__()
        self.shortcut, self.body = shortcut, nn.Sequential(*body)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x) + self.shortcut(x)


def simple_cnn() -> list[nn.Module]:
    layers: list[nn.Module] = []
    for pair in itertools.pairwise((3, 32, 64, 128)):
        layers += [conv(*pair), nn.MaxPool2d(2), relu()]
    return [*layers, nn.Dropout(0.2), *perceptron((2048, 1024, 512), 0.2)]


def cifar_resnet(blocks: int) -> list[nn.Module]:
    def normalised(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
        return [conv(inputs, outputs, stride, bias=False), nn.BatchNorm2d(outputs)]

    layers = [*normalised(3, 16), relu()]
    for a, b in itertools.pairwise([16] + [16] * blocks + [32] * blocks + [64] * blocks):
        shortcut = nn.Identity() if a == b else nn.Conv2d(a, b, 1, 2, bias=False)
        layers += [Residual(shortcut, *normalised(a, b, b // a), relu(), *normalised(b, b)), relu()]
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Dropout(0.3), *perceptron((64,), 0)]


def resvgg() -> list[nn.Module]:
    layers: list[nn.Module] = []
    pairs = itertools.pairwise((3, 64, 128, 256, 512, 512))
    for (a, b), further in zip(pairs, (1, 1, 2, 2, 2), strict=True):
        rest = [layer for _ in range(further) for layer in (relu(), conv(b, b))]
        layers += [Residual(nn.Conv2d(a, b, 1), conv(a, b), *rest), nn.MaxPool2d(2), relu()]
    return [*layers, *perceptron((25_088, 256, 128), 0)]


def leaf() -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Conv2d(3, 64, 7, 2, 1), nn.MaxPool2d(3, 2), relu()]
    for a, b in itertools.pairwise((64, 128, 256, 384)):
        layers += [conv(a, b), relu(), conv(b, b), nn.MaxPool2d(3, 2, int(b == 384)), relu()]
    return [*layers, nn.Conv2d(384, 128, 1), relu(), *perceptron((6272, 2048, 2048), 0.5)]


def resnet50() -> list[nn.Module]:
    return [torchvision.models.resnet50(num_classes=10)]


NETWORKS = {
    "simple_cnn_table2": (simple_cnn, 32),
    "resnet20": (lambda: cifar_resnet(3), 32),
    "resnet164": (lambda: cifar_resnet(27), 32),
    "resvgg16": (resvgg, 224),
    "resnet50": (resnet50, 224),
    "leaf": (leaf, 225),
    "predict": (resnet50, 224),
}


def seconds_each(work: Callable[[], object], times: int) -> float:
    def finish(count: int) -> float:
        for _ in range(count):
            work()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    start = finish(max(times // 5, 1))
    return (finish(times) - start) / times


def in_one_graph(work: Callable[[], None]) -> Callable[[], None]:
    with torch.cuda.stream(torch.cuda.Stream()):  # capture needs a warm-up on another stream
        seconds_each(work, 3)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph.replay


def peak_flops(dtype: torch.dtype) -> float:
    """One product, also as a 1x1 convolution: on AMD's CPUs, oneDNN is far faster than MKL."""
    size = 8192 if DEVICE == "cuda" else 2048
    matrix = torch.randn(size, size, dtype=dtype, device=DEVICE)
    images, kernel = matrix.view(-1, 8, 8, size).permute(0, 3, 1, 2), matrix[..., None, None]
    forms = lambda: matrix @ matrix, lambda: nn.functional.conv2d(images, kernel)
    return 2 * size**3 / min(seconds_each(form, 1) for form in forms * 3)


def main(name: str, batch: int, steps: int, dtype: torch.dtype, tuned: bool) -> None:
    torch.backends.cudnn.benchmark = True
    (build, side), trains, captured = NETWORKS[name], name != "predict", tuned and DEVICE == "cuda"
    layout = torch.channels_last if tuned else torch.contiguous_format
    model = nn.Sequential(*build()).to(DEVICE, memory_format=layout).train(trains)
    images = torch.randn(batch, 3, side, side).to(DEVICE, memory_format=layout)
    labels = torch.randint(10, (batch,), device=DEVICE)
    with FlopCounterMode(display=False) as counter:
        logits = model(images[:2])
        if trains:
            logits.sum().backward()
    del logits  # its graph would tie the gradients to this stream, and break the capture
    if name == "leaf":
        optimiser = torch.optim.SGD(model.parameters(), 1e-3, 0.9, fused=tuned or None)
    else:
        optimiser = torch.optim.Adam(model.parameters(), fused=tuned or None, capturable=captured)
    forward = torch.compile(model) if captured else model
    half = tuned and dtype != torch.float32

    def step() -> None:
        optimiser.zero_grad()
        with (
            torch.inference_mode(not trains),
            torch.autocast(DEVICE, torch.bfloat16, enabled=half, cache_enabled=False),
        ):
            loss = nn.functional.cross_entropy(forward(images), labels)
        if trains:
            loss.backward()
            optimiser.step()

    rate = batch / seconds_each(in_one_graph(step) if captured else step, steps)
    print(rate, counter.get_total_flops() / 2e9, peak_flops(dtype) / 1e9)


if __name__ == "__main__":
    name, batch, steps, precision, *plain = sys.argv[1:]
    main(name, int(batch), int(steps), getattr(torch, precision), not plain)
