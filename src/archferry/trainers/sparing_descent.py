"""SGD for a supernet whose draw is known only to the device."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from archferry.trainers.descent import Descent
from archferry.trainers.recipes import Training


class SparingDescent(Descent):
    """Takes a gradient of all zeros for none: such a parameter sees no momentum and no decay."""

    def __init__(self, parameters: Iterable[nn.Parameter], training: Training) -> None:
        super().__init__(parameters, training)
        self._state = _move_into_one([*self._parameters, *self._momenta]).view(2, -1)
        sizes = torch.tensor([parameter.numel() for parameter in self._parameters])
        self._owners = torch.repeat_interleave(sizes).to(self._state.device, torch.int32)

    def _update(self) -> None:
        gradients = [parameter.grad for parameter in self._parameters]
        was_drawn = torch.stack(torch._foreach_norm(gradients)) != 0  # type: ignore[arg-type]
        before = self._state.clone()
        super()._update()
        self._state.copy_(self._state.where(was_drawn.index_select(0, self._owners), before))


@torch.no_grad()
def _move_into_one(tensors: Sequence[Tensor]) -> Tensor:
    """Each tensor keeps its values and layout, but becomes a view of the vector returned."""
    stored = [tensor.as_strided((tensor.numel(),), (1,)) for tensor in tensors]
    vector = torch.cat(stored)
    for tensor, part in zip(tensors, vector.split([len(part) for part in stored]), strict=True):
        tensor.data = part.as_strided(tensor.shape, tensor.stride())
    return vector
