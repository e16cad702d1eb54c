"""A checker for authors of new spaces."""

import numpy as np

from archferry.core.errors import InputError
from archferry.core.space import Space, as_designs


def check_space(space: Space, samples: int = 200, seed: int = 0) -> None:
    """Raise an InputError that names the likely mistake, if the space breaks its contract."""
    designs = space.sample(np.random.default_rng(seed), samples)
    for step, decision in enumerate(space.decisions):
        mask = space.mask(designs[:, :step])
        shape = (samples, len(decision.options))
        if getattr(mask, "shape", None) != shape or mask.dtype != bool:
            raise InputError(f"For {decision.name!r}, mask must return booleans shaped {shape}.")
        if not mask.any(1).all():
            prefix = designs[~mask.any(1), :step][0].tolist()
            raise InputError(f"After {prefix}, {decision.name!r} has no option. Mask it earlier.")
    for design in as_designs(designs):
        canonical, simplest = space.canonical(design), space.simplest(design)
        laws = {
            "parse must undo format": space.parse(space.format(design)) == design,
            "canonical must return a legal design": space.is_legal(canonical),
            "canonical must leave its own result alone": space.canonical(canonical) == canonical,
            "simplest must return a legal design": space.is_legal(simplest),
            "simplest must return a canonical design": space.canonical(simplest) == simplest,
            "simplest must leave its own result alone": space.simplest(simplest) == simplest,
        }
        for law, holds in laws.items():
            if not holds:
                raise InputError(f"{law}, and for {space.format(design)} it does not.")
