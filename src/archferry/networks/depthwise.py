"""Depthwise convolution and average pooling with a fast backward pass on CPUs.

PyTorch's CPU backend has a fast forward kernel for any channels-last depthwise convolution, but
its backward kernels are 10 to 100 times slower for dilated, strided and 5x5 ones. Both gradients
are themselves depthwise convolutions, so training computes them with the forward kernel.
Evaluation, export and other devices use the standard operators.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight


class DepthwiseConv(nn.Conv2d):
    """One filter per channel, padded so that only the stride changes the size."""

    def __init__(self, channels: int, kernel: int, stride: int, dilation: int) -> None:
        padding = dilation * (kernel // 2)
        super().__init__(
            channels, channels, kernel, stride, padding, dilation, groups=channels, bias=False
        )

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu and is_channels_last_in_training(input):
            return _Depthwise.apply(input, self.weight, self.stride[0], self.dilation[0])
        return super().forward(input)


def average_pool(x: Tensor, stride: int) -> Tensor:
    """The 3x3 mean, leaving padding out of the count."""
    if not is_channels_last_in_training(x):
        return functional.avg_pool2d(x, 3, stride, padding=1, count_include_pad=False)
    if not x.is_cpu:
        # Before torch 2.14, CUDA's channels-last gradient is wrong wherever there is padding.
        pooled = functional.avg_pool2d(x.contiguous(), 3, stride, 1, count_include_pad=False)
        return pooled.contiguous(memory_format=torch.channels_last)
    ones = x.new_ones(x.shape[1], 1, 3, 3)
    counts = _convolve(torch.ones_like(x[:1]), ones, stride, 1)
    return _Depthwise.apply(x, ones, stride, 1) / counts


def is_channels_last_in_training(x: Tensor) -> bool:
    """Whether a backward pass will reach ``x``, and the tuned layout is in use."""
    is_recorded = x.requires_grad and not torch.compiler.is_compiling()
    return is_recorded and x.is_contiguous(memory_format=torch.channels_last)


def _convolve(x: Tensor, weight: Tensor, stride: int, dilation: int) -> Tensor:
    padding = dilation * (weight.shape[-1] // 2)
    return functional.conv2d(x, weight, None, stride, padding, dilation, groups=x.shape[1])


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int, dilation: int) -> Tensor:
        weight = weight.to(x.dtype)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.geometry = x.shape, stride, dilation
        return _convolve(x, weight, stride, dilation)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        shape, stride, dilation = ctx.geometry
        grad = grads[0].to(weight.dtype).contiguous(memory_format=torch.channels_last)
        for_input, for_weight = ctx.needs_input_grad[:2]
        return (
            _input_gradient(grad, weight, shape, stride, dilation) if for_input else None,
            _weight_gradient(grad, x, weight.shape[-1], stride, dilation) if for_weight else None,
            None,
            None,
        )


def _input_gradient(
    grad: Tensor, weight: Tensor, shape: torch.Size, stride: int, dilation: int
) -> Tensor:
    if stride > 1:
        spread = torch.empty(shape, dtype=grad.dtype, memory_format=torch.channels_last).zero_()
        spread[:, :, ::stride, ::stride] = grad
        grad = spread
    return _convolve(grad, weight.flip(2, 3), 1, dilation)


def _weight_gradient(grad: Tensor, x: Tensor, kernel: int, stride: int, dilation: int) -> Tensor:
    batch, channels, height, width = x.shape
    padding = dilation * (kernel // 2)
    if kernel == 3 and dilation == 1 and width > 1:
        # The one case with a fast kernel of its own, which in bfloat16 is wrong at a width of 1.
        shape = (channels, 1, kernel, kernel)
        return conv2d_weight(x, shape, grad, stride, padding, groups=channels)
    # Each plane of each image is correlated with its own gradient, which serves as the filter.
    # Stride and dilation swap roles.
    planes = x.permute(2, 3, 0, 1).reshape(1, height, width, -1).permute(0, 3, 1, 2)
    filters = grad.reshape(batch * channels, 1, *grad.shape[2:])
    taps = functional.conv2d(planes, filters, None, dilation, padding, stride, batch * channels)
    taps = taps[:, :, :kernel, :kernel].reshape(batch, channels, 1, kernel, kernel)
    return taps.sum(0, dtype=torch.promote_types(taps.dtype, torch.float32))
