"""Joins Ray Train's workers into torch.distributed's default group.

Ray's own `TorchConfig` has the group's store listen on every network interface, with no
authentication. Here it listens on the node's address alone, which for a local Ray is loopback.
"""

import ipaddress
import os
import socket
from datetime import timedelta

import ray
import ray.train
import torch
from ray.train.collective import broadcast_from_rank_zero
from torch import distributed

from archferry.trainers.team import Team

_TIMEOUT = timedelta(minutes=30)
"""Ray Train's own default. It notices a dead worker much sooner."""


def join_team(on_gpu: bool) -> tuple[Team, torch.device]:
    context = ray.train.get_context()
    team = Team(context.get_world_rank(), context.get_world_size())
    device = torch.device("cpu")
    if on_gpu:
        from ray.train.torch import get_device

        torch.cuda.set_device(device := get_device())
    host = ipaddress.ip_address(ray.util.get_node_ip_address())
    if host.is_loopback:
        # Otherwise both listen wherever the host's name, or the first network card, points.
        interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    address, descriptor = None, None
    if team.rank == 0:
        family = socket.AF_INET6 if host.version == 6 else socket.AF_INET
        listener = socket.create_server((str(host), 0), family=family)
        address, descriptor = listener.getsockname()[:2], listener.detach()
    first_host, port = broadcast_from_rank_zero(address)
    store = distributed.TCPStore(
        first_host, port, team.size, team.rank == 0, _TIMEOUT, master_listen_fd=descriptor
    )
    distributed.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=team.rank,
        world_size=team.size,
        timeout=_TIMEOUT,
    )
    return team, device
