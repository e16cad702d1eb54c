"""Spaces by name."""

import pkgutil

from archferry.core.errors import unknown
from archferry.core.space import Space

SPACES = {
    "darts": "archferry.spaces.darts:DartsSpace",
    "nb201": "archferry.spaces.nb201:NB201Space",
    "graph": "archferry.spaces.graph:GraphSpace",
    "residual": "archferry.spaces.residual:ResidualSpace",
    "residual-small": "archferry.spaces.residual:small_residual_space",
}


def load_space(name: str) -> Space:
    if name not in SPACES:
        raise unknown("space", name, SPACES)
    return pkgutil.resolve_name(SPACES[name])()
