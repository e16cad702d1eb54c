"""The Triton kernels. Each runs several rows of the table at once, one per index of grid axis 2.

Axis 0 shares out tiles of pixels and axis 1 blocks of channels. Only tile sizes and alignment are
compiled in, so a new cell needs no new kernel. Sums are kept in the type of `weights`.
"""

from archferry.networks.fused.kernels.convolutions import dense, dense_weights
from archferry.networks.fused.kernels.terms import combine, distribute, moments
from archferry.networks.fused.kernels.windows import window, window_weights

__all__ = ["combine", "dense", "dense_weights", "distribute", "moments", "window", "window_weights"]
