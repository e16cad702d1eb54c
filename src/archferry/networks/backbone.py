"""What every network gives its head."""

from torch import Tensor, nn


class Backbone(nn.Module):
    """Turns images into feature maps, one per stage, from the finest to the coarsest.

    Attributes:
        channels: The width of each feature map.
        strides: How many input pixels one step in each feature map spans.
        auxiliary_channels: The width of the map that an auxiliary classifier reads, if any.
        is_cell_stack: Whether it is made of narrow cells, for which `fused` has kernels.
    """

    channels: tuple[int, ...]
    strides: tuple[int, ...]
    auxiliary_channels: int | None = None
    is_cell_stack = False

    def forward(self, images: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def forward_with_auxiliary(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        """The feature maps and the auxiliary one. Needed only with ``auxiliary_channels``."""
        raise NotImplementedError
