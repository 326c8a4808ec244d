"""Starting the processes of each stage across the job's nodes."""

import importlib.util
import json
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from launch.cluster.backends.shell import handed_over
from launch.cluster.nodes.base import Node, Nodes
from launch.cluster.processes import ALLOCATOR_SETTINGS, DRIVER_DEFAULTS, DRIVER_MODULE, Child, dismiss_standby
from launch.cluster.supervisor import supervise
from launch.cluster.watchers import HangWatch, StopRelay
from launch.display import say
from pipeline.config.schema import Config
from pipeline.config.variables import expand_environment
from pipeline.run.folder import RunFolder
from training.distributed.parallel_config import Machine, ParallelConfig


def _on(node: Node) -> str:
    return node.name and f" on {node.name}"


def _environment(config: Config | None, node: Node) -> dict[str, str]:
    """A node of a cluster has `launch.env` from its own script, so no value crosses the agents' links."""
    return {} if node.name or not config else expand_environment(config.launch.env) | handed_over(config)


def preprocess_on(nodes: Nodes, config: Config) -> None:
    """Runs preprocessing on the first node, or on all of them through Dask, and waits for it."""
    run, found = RunFolder.of(config), nodes.gather()
    nodes.check([str(run.config)])
    if found[0].name or config.launch.env or config.preprocess.runner != "local":
        dismiss_standby(DRIVER_MODULE)  # It has done the imports for this machine's environment and the local runner.
    title, log = f"Preprocessing{_on(found[0])}", run.logs / "preprocess.log"
    driver = Child(title, log, [DRIVER_MODULE, str(run.root)], _environment(config, found[0]), DRIVER_DEFAULTS)
    wanted = config.launch.preprocess.nodes
    found = found if wanted == "auto" else found[:wanted]
    is_spread = len(found) > 1 and config.preprocess.runner == "local"
    if is_spread and not importlib.util.find_spec("distributed"):
        say(f"Preprocessing on {found[0].name} alone. To use all nodes, run `pip install '.[dask]'` on each.")
        is_spread = False
    supervise(_with_dask(driver, found, nodes.free_port(), config) if is_spread else [driver], nodes, run)


def _with_dask(driver: Child, nodes: Sequence[Node], port: int, config: Config) -> list[Child]:
    from preprocess.beam.runners.own_dask import private_environment

    driver = replace(driver, environment=driver.environment | private_environment(config.launch.start_timeout))
    address, wanted = f"tls://{nodes[0].address}:{port}", config.preprocess.workers
    hosts = [index for index, node in enumerate(nodes) for _ in range(node.cores)]
    hosts = hosts if wanted == "auto" else [number % len(nodes) for number in range(wanted)]

    def service(role: str, index: int, *arguments: str) -> Child:
        title, log = f"A Dask {role}{_on(nodes[index])}", driver.log.with_name(f"dask-{index}.log")
        module = ["preprocess.beam.runners.own_dask", role, address, *arguments]
        return replace(driver, title=title, log=log, arguments=module, node=index, is_service=True)

    workers = [service("worker", index, nodes[index].address) for index in hosts]
    return [replace(driver, arguments=[*driver.arguments, address, str(len(hosts))]), service("scheduler", 0), *workers]


def train_on(
    nodes: Nodes,
    machines: Sequence[Machine],
    config: Config,
    parallel_configs: list[ParallelConfig],
    checkpoint: Path | None,
    deadline: float | None,
) -> None:
    """Runs the training processes on all nodes, and waits for them. Each phase has its own parallel config."""
    run, counts = RunFolder.of(config), [machine.processes(config.launch.processes) for machine in machines]
    with meeting_on(nodes, counts) as (url, shares):
        arguments = ["training.worker", str(run.root), url, json.dumps([one.model_dump() for one in parallel_configs])]
        arguments += [shares, str(checkpoint or ""), str(deadline or "")]
        template = Child("Training process", run.logs, arguments)
        children = one_for_each_rank(template, nodes.gather(), counts, parallel_configs[0].device, config)
        relay = StopRelay()
        with relay.listening():
            supervise(children, nodes, run, [relay, HangWatch(children, config.launch.hang_timeout)])


@contextmanager
def meeting_on(nodes: Nodes, counts: Sequence[int]) -> Iterator[tuple[str, str]]:
    """Yields the URL at which so many processes on each node meet, and as JSON each node's name and count."""
    found = nodes.gather()
    # On one machine the processes meet through a file, so no port is open to others.
    with tempfile.TemporaryDirectory(prefix="maskwright-") as folder:
        url = f"tcp://{found[0].address}:{nodes.free_port()}" if found[0].name else f"file://{folder}/rendezvous"
        yield url, json.dumps([(node.name, count) for node, count in zip(found, counts, strict=True)])


def one_for_each_rank(
    template: Child, nodes: Sequence[Node], counts: Sequence[int], device: str, config: Config | None
) -> list[Child]:
    """Returns `counts` children on each node, each with its rank's title, variables and log in `template.log`."""
    places = [(index, local) for index, count in enumerate(counts) for local in range(count)]
    children = []
    for rank, (index, local) in enumerate(places):
        node = nodes[index]
        environment = _environment(config, node)
        environment |= rank_environment(device, rank, len(places), local, counts[index], node)
        defaults = {"OMP_NUM_THREADS": str(max(1, node.cores // counts[index]))}
        if device == "cpu":
            defaults |= ALLOCATOR_SETTINGS
        # Left to itself, gloo goes by the host's name, which often stands for a loopback address.
        if node.interface:
            defaults["GLOO_SOCKET_IFNAME"] = node.interface
        title, log = f"{template.title} {rank}{_on(node)}", template.log / f"rank-{rank}.log"
        children.append(Child(title, log, template.arguments, environment, defaults, index))
    return children


def rank_environment(
    device: str, rank: int, processes: int, local: int | None = None, on_node: int = 0, node: Node | None = None
) -> dict[str, str]:
    """Returns the environment variables that give a process its rank.

    Without the last three arguments, all processes are on this machine.
    """
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
    variables = {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank if local is None else local),
        "WORLD_SIZE": str(processes),
        "LOCAL_SIZE": str(on_node or processes),
        "DS_ACCELERATOR": device,
    }
    if not (node and node.name):
        variables |= dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], loopback)
    return variables
