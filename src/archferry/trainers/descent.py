"""SGD with a recipe's momentum, decay and clipping."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from archferry.trainers.recipes import Training


class Descent:
    """Steps only the parameters that got a gradient: the rest see no momentum and no decay."""

    def __init__(self, parameters: Iterable[nn.Parameter], training: Training) -> None:
        self._training = training
        self._parameters = list(parameters)
        self._optimiser = torch.optim.SGD(
            self._parameters,
            training.learning_rate,
            training.momentum,
            weight_decay=training.weight_decay,
            nesterov=training.nesterov,
            fused=training.tuned,
        )
        # The fused kernel needs every buffer to exist, laid out like its parameter. So they are
        # made here, and loading copies into them.
        self._momenta = [torch.zeros_like(parameter) for parameter in self._parameters]
        for parameter, momentum in zip(self._parameters, self._momenta, strict=True):
            self._optimiser.state[parameter]["momentum_buffer"] = momentum

    def step(self, loss: Tensor, learning_rate: float | Tensor) -> None:
        loss.backward()
        self.descend(learning_rate)

    def descend(self, learning_rate: float | Tensor) -> None:
        """Along the gradients that the parameters hold, which it clears."""
        if self._training.gradient_clip is not None:
            nn.utils.clip_grad_norm_(self._parameters, self._training.gradient_clip)
        self._optimiser.param_groups[0]["lr"] = learning_rate
        self._update()
        self._optimiser.zero_grad()

    def _update(self) -> None:
        self._optimiser.step()

    def state_dict(self) -> list[Tensor]:
        return self._momenta

    def load_state_dict(self, momenta: Sequence[Tensor]) -> None:
        for own, saved in zip(self._momenta, momenta, strict=True):
            own.copy_(saved)
