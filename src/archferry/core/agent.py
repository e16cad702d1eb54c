"""What meta-training leaves: the source evaluations, and what a searcher learned from them."""

import hashlib
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from archferry.core.errors import InputError
from archferry.core.state import load_state, save_state

AGENT_FILE = "agent.safetensors"


@dataclass(frozen=True, eq=False)
class History:
    """The evaluations of one task. Higher rewards are better, and NaN marks a failure."""

    task: str
    designs: np.ndarray
    rewards: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Agent:
    """Any transfer searcher can use any agent: what `learned` lacks comes from `histories`."""

    space: dict[str, Any]
    histories: tuple[History, ...]
    seed: int
    learned: dict[str, Any]
    """Weights, under the name of the searcher that learned them."""

    def __repr__(self) -> str:
        sources = ", ".join(f"{h.task}: {len(h.rewards)}" for h in self.histories)
        return f"<Agent for {self.space['name']}; evaluations of {sources}>"

    def save(self, folder: str | Path) -> None:
        """Write the agent into `folder`, which must not hold one already."""
        path = Path(folder) / AGENT_FILE
        if path.exists():
            raise InputError(f"{folder} holds an agent already. Save to another folder.")
        path.parent.mkdir(parents=True, exist_ok=True)
        self.write(path)

    def write(self, file: Path) -> None:
        save_state(file, asdict(self))

    @classmethod
    def load(cls, path: str | Path) -> "Agent":
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"{path!r:.80} is no agent. Make one with `archferry.meta_train`.")
        file = Path(path) / AGENT_FILE if Path(path).is_dir() else Path(path)
        state = load_state(file) if file.is_file() else {}
        if "histories" not in state:
            raise InputError(f"There is no agent at {path}. Make one with `archferry meta-train`.")
        state["histories"] = tuple(History(**history) for history in state["histories"])
        return cls(**state)

    def fingerprint(self) -> str:
        evaluations = b"".join(h.designs.tobytes() + h.rewards.tobytes() for h in self.histories)
        return hashlib.sha256(evaluations + str((self.seed, *self.learned)).encode()).hexdigest()
