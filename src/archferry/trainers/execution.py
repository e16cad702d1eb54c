"""Where and how a network runs: the device, the precision and the memory layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from archferry.core.errors import InputError
from archferry.networks.fused.run import Fused, kernels_can_be_built
from archferry.trainers.replay import Replay

Network = TypeVar("Network", bound=nn.Module)


@dataclass(frozen=True)
class Execution:
    """Tuned means channels-last, fused optimisers, CUDA graphs, and bfloat16 if it is native.

    Untuned is plain float32 PyTorch, which the tests hold the tuned path to.
    """

    device: torch.device
    tuned: bool
    bfloat16: bool
    fused: bool = False
    """Whether stacks of cells train on the kernels of `networks.fused`."""

    @classmethod
    def choose(cls, device: str | None = None, tuned: bool = True) -> "Execution":
        chosen = _find_device(device)
        bfloat16 = tuned and _has_native_bfloat16(chosen)
        fused = bfloat16 and chosen.type == "cuda" and kernels_can_be_built()
        return cls(chosen, tuned, bfloat16, fused)

    def fusion(self) -> Fused | None:
        dtype = torch.bfloat16 if self.bfloat16 else torch.get_default_dtype()
        return Fused(dtype) if self.fused else None

    def replay(self, possible: bool = True) -> Replay:
        """For steps that, if ``possible``, never wait for the device."""
        return Replay(self.device, possible and self.tuned and self.device.type == "cuda")

    @property
    def _layout(self) -> torch.memory_format:
        # MPS has had faults in channels-last backward passes, and gains nothing known from them.
        is_last = self.tuned and self.device.type != "mps"
        return torch.channels_last if is_last else torch.contiguous_format

    def place(self, network: Network) -> Network:
        return network.to(self.device, memory_format=self._layout)  # type: ignore[call-overload]

    def lay_out(self, images: Tensor) -> Tensor:
        # Unlike `contiguous`, `to` also settles the strides of one-channel images.
        return images.to(memory_format=self._layout)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16)

    @contextmanager
    def seeded(self, seed: int, stream: int) -> Iterator[None]:
        """Run on a random stream of its own, and leave the caller's generators as they were."""
        accelerators = [] if self.device.type == "cpu" else [self.device]
        was_autotuning = torch.backends.cudnn.benchmark
        torch.backends.cudnn.benchmark = self.tuned
        try:
            with torch.random.fork_rng(accelerators, device_type=self.device.type):
                torch.manual_seed(int(np.random.SeedSequence([seed, stream]).generate_state(1)[0]))
                yield
        finally:
            torch.backends.cudnn.benchmark = was_autotuning


def _find_device(name: str | None) -> torch.device:
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present += ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    wanted = "cuda:0" if name == "cuda" else name or present[0]
    if wanted not in present:
        raise InputError(f"There is no device {name!r} here. Choose from: {', '.join(present)}.")
    return torch.device(wanted)


def _has_native_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
