"""What a network costs, counted from the network itself."""

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def count_macs(module: nn.Module, channels: int, height: int, width: int) -> int:
    """Multiply-accumulates of convolutions and linear layers for one image, without biases."""
    was_training = module.training
    image = next(module.parameters()).new_zeros(1, channels, height, width)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        module.eval()(image)
    module.train(was_training)
    return counter.get_total_flops() // 2
