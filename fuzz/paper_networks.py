"""The architectures of the white paper's networks, with seeded random weights."""

import torch
from torch import nn


def fashion() -> tuple[list[nn.Module], tuple[int, ...]]:
    sizes = [(784, 32), (32, 16), (16, 10)]
    return [layer for size in sizes for layer in (nn.Linear(*size), nn.Sigmoid())], (784,)


def skin() -> tuple[list[nn.Module], tuple[int, ...]]:
    layers: list[nn.Module] = []
    for channels in [(3, 16), (16, 32), (32, 64), (64, 128)]:
        layers += [nn.Conv2d(*channels, 3, padding=1), nn.Mish(), nn.AvgPool2d(2)]
    return [*layers, nn.Flatten(), nn.Linear(768, 64), nn.Linear(64, 7)], (3, 45, 60)


def faces() -> tuple[list[nn.Module], tuple[int, ...]]:
    layers: list[nn.Module] = []
    for sizes in [(3, 16, 7, 6), (16, 32, 3, 2)]:
        layers += [nn.Conv2d(*sizes), nn.BatchNorm2d(sizes[1]), nn.Mish()]
    for n, channels in enumerate([(32, 32), (32, 32), (32, 48), (48, 64)]):
        layers += [nn.Conv2d(*channels, 3), nn.Mish(), nn.BatchNorm2d(channels[1]), nn.Mish()]
        layers += [nn.AvgPool2d(2)] * (n % 2)
    head = [nn.Flatten(), nn.Linear(256, 128), nn.Linear(128, 32), nn.Linear(32, 2)]
    return layers + head, (3, 256, 256)


def vga() -> tuple[list[nn.Module], tuple[int, ...]]:
    first, second = (nn.Conv2d(channels, 8, 3, padding=1) for channels in (3, 8))
    return [first, nn.ReLU(), second, nn.ReLU(), nn.Conv2d(8, 1, 1)], (3, 480, 640)


@torch.no_grad()
def network(name: str) -> tuple[nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    layers, shape = {build.__name__: build for build in (fashion, skin, faces, vga)}[name]()
    for layer in layers:
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.uniform_(-0.2, 0.2)
            layer.running_var.uniform_(0.5, 1.5)
    return nn.Sequential(*layers).eval(), torch.rand(1, *shape)
