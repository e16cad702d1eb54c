"""Whether a cluster can meet a request. Ray itself would wait for ever, in silence."""

import logging
import math
import time
from dataclasses import dataclass
from typing import Any

import ray
from ray.autoscaler.v2.sdk import get_cluster_resource_state

from archferry.core.errors import InputError

logger = logging.getLogger(__name__)

_PATIENCE_S = 60


@dataclass(frozen=True)
class Request:
    """What one run or evaluation needs, on one node."""

    cpus: float = 1
    gpus: float = 0

    def __str__(self) -> str:
        return f"{self.cpus:g} CPU and {self.gpus:g} GPU"

    def room_on(self, node: dict[str, Any]) -> int:
        """How many fit at once. A fraction never spans two GPUs."""
        cpus, gpus = (node["Resources"].get(name, 0) for name in ("CPU", "GPU"))
        by_gpu = gpus * _times(1, self.gpus) if 0 < self.gpus < 1 else _times(gpus, self.gpus)
        return int(min(_times(cpus, self.cpus), by_gpu))

    def nodes(self) -> list[dict[str, Any]]:
        return [node for node in ray.nodes() if node["Alive"] and self.room_on(node)]

    def require_room(self, remedy: str, autoscaling: bool) -> int:
        """How many the cluster can hold at once. Only one that can grow may answer 0."""
        if room := sum(map(self.room_on, self.nodes())):
            return room
        if not autoscaling:
            sizes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            largest = Request(
                *(max(size.get(name, 0) for size in sizes) for name in ("CPU", "GPU"))
            )
            raise InputError(f"No node has {self}; the most on one is {largest}. {remedy}")
        logger.warning(
            f"No node has {self} yet. Waiting for the autoscaler to add one; `ray status` shows "
            "how far it is."
        )
        return 0


def _times(supply: float, demand: float) -> float:
    return math.floor(supply / demand + 1e-9) if demand else math.inf


def usable_gpus(wanted: float) -> float:
    """Work that would like a GPU runs without one on a cluster that has none."""
    return wanted if ray.cluster_resources().get("GPU") else 0


def can_grow() -> bool:
    """The cluster launcher and KubeRay give their nodes a type; `ray start` by hand does not."""
    state = get_cluster_resource_state(ray.experimental.internal_kv.internal_kv_get_gcs_client())
    return any(node.ray_node_type_name for node in state.node_states)


class WaitNotice:
    """Says once why nothing has been running for a while."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._deadline = time.monotonic() + _PATIENCE_S

    def observe(self, working: bool) -> None:
        if working:
            self._deadline = time.monotonic() + _PATIENCE_S
        elif time.monotonic() > self._deadline:
            self._deadline = math.inf
            cause = "are all in use" if self._request.nodes() else "are gone or yet to come"
            logger.warning(
                f"Waiting for {self._request}: the nodes that have as much {cause}. "
                "Stopping now loses nothing."
            )
