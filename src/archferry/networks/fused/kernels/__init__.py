"""The Triton kernels. Each runs several rows of the table at once, one per index of grid axis 2.

All take the same buffers. Maps have the type of `arena`, and sums that of `weights`, of which
`rounded` is a copy in the maps' type. `T` is the launch's `rows.Form`.
"""

from archferry.networks.fused.kernels.dense import dense, dense_weights
from archferry.networks.fused.kernels.norms import combine, distribute, moments
from archferry.networks.fused.kernels.reading import as_constants
from archferry.networks.fused.kernels.windows import window, window_weights

__all__ = [
    "as_constants",
    "combine",
    "dense",
    "dense_weights",
    "distribute",
    "moments",
    "window",
    "window_weights",
]
