"""The settings of both CATCH searchers. Checking them needs neither torch nor Ray."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from archferry.core.settings import Settings

Fraction = Annotated[float, Field(ge=0, le=1)]


class ControllerSettings(Settings):
    """The defaults are the appendix's Table 2, in its NAS-Bench-201 adaptation column."""

    meta: bool = True
    """Whether to use an agent. Off is the paper's search from scratch."""
    encoder: bool = True
    """Off holds z at 0."""
    evaluator: bool = True
    """Off takes the controller's first new design."""
    lr: PositiveFloat = 1e-3
    entropy_weight: NonNegativeFloat = 0.03
    clip: PositiveFloat = 0.2
    discount: Fraction = 0.99
    gae_lambda: Fraction = 0.95
    value_weight: NonNegativeFloat = 1.0


class PaperSettings(ControllerSettings):
    """Tables 2, 4 and 5. The last group holds what the paper leaves open."""

    meta_lr: PositiveFloat = 1e-3
    meta_entropy_weight: NonNegativeFloat = 0.01
    lr_decay: Fraction = 0.99
    lr_decay_every: PositiveInt = 20
    memory: PositiveInt = 200
    """In transitions."""
    encoder_lr: PositiveFloat = 0.01
    kl_weight: NonNegativeFloat = 0.1
    evaluator_lr: PositiveFloat = 1e-4
    candidates: PositiveInt = 25
    exploration: Fraction = 0.5
    meta_exploration: Fraction = 1.0
    exploration_decay: Fraction = 0.025
    exploration_decay_steps: NonNegativeInt = 20
    priority_exponent: Fraction = 0.5
    correction_exponent: Fraction = 0.575
    correction_step: Fraction = 0.01

    passes: PositiveInt = 4
    """Gradient steps per evaluation."""
    batch_share: Annotated[float, Field(gt=0, le=1)] = 0.8
    """Of the history, in a context and in a replay batch."""
    meta_episode: PositiveInt = 20
    """Evaluations of one source task before meta-training turns to the next."""
    learning: Literal["all", "encoder"] = "all"
    """`encoder` freezes the controller and the evaluator, as for the appendix's Figure 2."""


class CatchSettings(ControllerSettings):
    lr: PositiveFloat = 0.01
    entropy_weight: NonNegativeFloat = 0.4
    ppo: bool = True
    """Off draws candidates uniformly."""
    candidates: Annotated[int, Field(ge=2)] = 128
    """Episodes per round."""
    rounds: PositiveInt = 2
    """Rounds of sampling and PPO against the evaluator, per proposal."""
    passes: PositiveInt = 1
    """Gradient steps per round."""
    meta_rounds: NonNegativeInt = 100
    optimism: NonNegativeFloat = 3.0
    """Standard deviations added to the evaluator's prediction."""
    trust: NonNegativeInt = 20
    """Optimism rises from 0 over this many evaluations, times how well the sources agree."""
    warm_up: NonNegativeInt = 3
    """Random designs at the start of a search without an agent."""
    wiring: bool = True
    """Whether the evaluator sees a cell's operations and paths."""
    refit: bool = True
    """Whether the evaluator's kernel is fitted to the task."""
