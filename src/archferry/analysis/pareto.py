"""The trade-off between reward and cost."""

import numpy as np
import pandas as pd

COSTS = ("latency_ms", "params")


def pareto_front(
    trials: pd.DataFrame, cost: str | None = None, minimize: bool = False
) -> pd.DataFrame:
    """The trials that no other beats on both the task's reward and `cost`, cheapest first.

    The default cost is latency, or else parameters. Without either, the front is empty.
    """
    cost = cost or next((name for name in COSTS if name in trials), None)
    if cost is None:
        return trials.iloc[:0]
    reward = "raw_reward" if "raw_reward" in trials else "reward"
    rows = trials.dropna(subset=[cost, reward]).sort_values(
        [cost, reward], ascending=[True, minimize]
    )
    gains = -rows[reward] if minimize else rows[reward]
    return rows[gains > gains.cummax().shift(fill_value=-np.inf)]
