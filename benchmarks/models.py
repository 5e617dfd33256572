"""Diffusion models, which transformers lacks. Like its own, they take a config and give a loss."""

import dataclasses
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import BlockMask, flex_attention

_FREQUENCIES = 128


class Result(NamedTuple):
    loss: Tensor


class _Times(nn.Module):
    """Embeds each example's level of noise."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.logspace(0, 3, _FREQUENCIES))
        self.layers = nn.Sequential(
            nn.Linear(2 * _FREQUENCIES, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
        )

    def forward(self, times: Tensor) -> Tensor:
        angles = times[:, None] * self.frequencies
        return self.layers(torch.cat([angles.cos(), angles.sin()], 1))


def _modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


class _TransformerBlock(nn.Module):
    def __init__(self, width: int, head_size: int) -> None:
        super().__init__()
        self.head_size = head_size
        self.modulation = nn.Linear(width, 6 * width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.query_norm, self.key_norm = (nn.RMSNorm(head_size, 1e-6) for _ in range(2))
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def _attend(self, x: Tensor, mask: BlockMask | None) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, -1, self.head_size)).unbind(2)
        q, k = self.query_norm(q.float()).to(v.dtype), self.key_norm(k.float()).to(v.dtype)
        heads = [tensor.transpose(1, 2) for tensor in (q, k, v)]
        if mask is None:
            attended = F.scaled_dot_product_attention(*heads)
        else:
            attended = flex_attention(*heads, block_mask=mask)
        return self.out(attended.transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, condition: Tensor, mask: BlockMask | None) -> Tensor:
        shift, scale, gate, *of_mlp = self.modulation(condition)[:, None].chunk(6, 2)
        x = x + gate * self._attend(_modulated(x, shift, scale), mask)
        shift, scale, gate = of_mlp
        return x + gate * self.mlp(_modulated(x, shift, scale))


@dataclasses.dataclass
class DiTConfig:
    model_type: ClassVar[str] = "dit"
    blocks: int = 12
    width: int = 768
    head_size: int = 64
    channels: int = 16


class DiT(nn.Module):
    """A transformer over patches. With a `mask`, its attention is `flex_attention`."""

    config_class = DiTConfig

    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.times, self.first = _Times(width), nn.Linear(config.channels, width)
        self.blocks = nn.ModuleList(
            _TransformerBlock(width, config.head_size) for _ in range(config.blocks)
        )
        self.last = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, config.channels))

    def forward(
        self, noisy: Tensor, times: Tensor, noise: Tensor, mask: BlockMask | None = None
    ) -> Result:
        x, condition = self.first(noisy).float(), self.times(times)
        for block in self.blocks:
            x = block(x, condition, mask)
        return Result(F.mse_loss(self.last(x).float(), noise))


def _normed_convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, 1, 1))


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, condition: int) -> None:
        super().__init__()
        self.first = _normed_convolution(inputs, outputs)
        self.second = _normed_convolution(outputs, outputs)
        self.shift = nn.Linear(condition, outputs)
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        return self.skip(x) + self.second(self.first(x) + self.shift(condition)[..., None, None])


@dataclasses.dataclass
class UNetConfig:
    model_type: ClassVar[str] = "unet"
    widths: tuple[int, ...] = (128, 256, 512)
    channels: int = 4


class UNet(nn.Module):
    """Each level has one residual block on the way down, and one on the way up."""

    config_class = UNetConfig

    def __init__(self, config: UNetConfig) -> None:
        super().__init__()
        self.config, widths, condition = config, config.widths, config.widths[-1]
        self.times, self.first = _Times(condition), nn.Conv2d(config.channels, widths[0], 3, 1, 1)
        above, below = (widths[0], *widths[:-1]), (*widths[1:], widths[-1])
        self.down = nn.ModuleList(
            _ResidualBlock(given, own, condition) for given, own in zip(above, widths, strict=True)
        )
        self.middle = _ResidualBlock(widths[-1], widths[-1], condition)
        self.up = nn.ModuleList(
            _ResidualBlock(given + own, own, condition)
            for given, own in zip(below[::-1], widths[::-1], strict=True)
        )
        self.last = _normed_convolution(widths[0], config.channels)

    def forward(self, noisy: Tensor, times: Tensor, noise: Tensor) -> Result:
        x, condition, skips = self.first(noisy), self.times(times), []
        for level, block in enumerate(self.down):
            x = block(F.avg_pool2d(x, 2) if level else x, condition)
            skips.append(x)
        x = self.middle(x, condition)
        for level, block in enumerate(self.up):
            x = F.interpolate(x, scale_factor=2.0) if level else x
            x = block(torch.cat([x, skips.pop()], 1), condition)
        return Result(F.mse_loss(self.last(x).float(), noise))
