"""Turns a built network's batch normalisation into group or synchronised normalisation."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.utils import parametrize

from archferry.networks.operations import Operation

_EPSILON = 1e-10
"""Far below the variance of any filter, even a wide one that weight decay has shrunk."""


class StandardisedWeight(nn.Module):
    """Gives each filter zero mean and unit variance (Qiao et al., 2019)."""

    def forward(self, weight: Tensor) -> Tensor:
        variance, mean = torch.var_mean(weight, (1, 2, 3), correction=0, keepdim=True)
        return (weight - mean) * (variance + _EPSILON).rsqrt()


def use_group_norm(network: nn.Module, groups: int) -> None:
    """A width that ``groups`` does not divide gets the next lower number that does."""
    for convolution in set(_normalised_convolutions(network)):
        if convolution.weight[0].numel() > 1:
            parametrize.register_parametrization(
                convolution, "weight", StandardisedWeight(), unsafe=True
            )

    def group_norm(norm: nn.BatchNorm2d) -> nn.Module:
        width = norm.num_features
        return nn.GroupNorm(max(n for n in range(1, groups + 1) if width % n == 0), width)

    _replace_batch_norms(network, group_norm)


def _normalised_convolutions(network: nn.Module) -> Iterator[nn.Conv2d]:
    """Without a norm after it, a standardised convolution would only magnify its input."""
    for module in network.modules():
        if isinstance(module, Operation) and module.norm is not None:
            yield from (layer for layer in module.modules() if isinstance(layer, nn.Conv2d))
        elif isinstance(module, nn.Sequential):
            for first, second in itertools.pairwise(module):
                if isinstance(first, nn.Conv2d) and isinstance(second, nn.BatchNorm2d):
                    yield first


def fix_standardised_weights(network: nn.Module) -> None:
    """Standardise once and for all, for a network that will train no more."""
    for module in list(network.modules()):
        if parametrize.is_parametrized(module):
            parametrize.remove_parametrizations(module, "weight")


def plain_name(name: str) -> str:
    """What a weight is called in a network without standardisation."""
    return name.replace(".parametrizations.weight.original", ".weight")


def synchronise_batch_norms(network: nn.Module) -> None:
    """Take statistics over all workers' images. The saved state keeps its names."""
    if next(network.parameters()).is_cuda:
        nn.SyncBatchNorm.convert_sync_batchnorm(network)
        return

    def shared(norm: nn.BatchNorm2d) -> nn.Module:
        replacement = _SharedBatchNorm(norm.num_features)
        replacement.load_state_dict(norm.state_dict())
        return replacement

    _replace_batch_norms(network, shared)


def _replace_batch_norms(network: nn.Module, make: Callable[[nn.BatchNorm2d], nn.Module]) -> None:
    for name, module in list(network.named_modules()):
        if isinstance(module, nn.BatchNorm2d):
            network.set_submodule(name, make(module))


class _SumOverWorkers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return _SumOverWorkers.apply(grads[0])


class _SharedBatchNorm(nn.BatchNorm2d):
    """`nn.SyncBatchNorm` for CPUs, where torch's own refuses to run."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        # In float64, since the variance is a difference of two large sums.
        x, axes = input.double(), (0, 2, 3)
        own_count = x.new_full((x.shape[1],), x.numel() / x.shape[1])
        sums = torch.stack([own_count, x.sum(axes), x.square().sum(axes)])
        count, total, squares = _SumOverWorkers.apply(sums)
        mean = total / count
        variance = squares / count - mean.square()
        with torch.no_grad():
            self.running_mean.lerp_(mean.float(), self.momentum)
            self.running_var.lerp_((variance * count / (count - 1)).float(), self.momentum)
            self.num_batches_tracked += 1
        scale = self.weight * (variance + self.eps).rsqrt()
        shift = self.bias - mean * scale
        return (x * scale[:, None, None] + shift[:, None, None]).to(input.dtype)
