"""What a stage asks of its machines, and the simplest answer: this one."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from launch.cluster.processes import Child, Group, running_here
from pipeline.hardware import count_cores
from training.distributed.parallel_config import Machine


@dataclass(frozen=True)
class Node:
    name: str  # empty for the command's own machine
    cores: int
    address: str = ""  # by which the other nodes reach it
    interface: str = ""  # which has that address


class Nodes(Protocol):
    seconds_to_hear: float  # from a process's end until the launcher knows of it

    def gather(self) -> list[Node]:
        """Starts them, or waits for them, if they are not all there."""

    def machines(self) -> list[Machine]:
        """Their devices."""

    def check(self, files: Sequence[str]) -> None:
        """That all see these files as the launcher does."""

    def free_port(self) -> int:
        """On the first node."""

    def running(self, children: Sequence[Child]) -> AbstractContextManager[Group]: ...


class ThisMachine:
    seconds_to_hear = 0.1

    def gather(self) -> list[Node]:
        return [Node("", count_cores())]

    def machines(self) -> list[Machine]:
        from training.distributed.devices import this_machine  # Imports torch, which preprocessing can do without.

        return [this_machine()]

    def check(self, files: Sequence[str]) -> None:
        """There is no other view of them."""

    def free_port(self) -> int:
        raise AssertionError("one machine's processes need no port")

    def running(self, children: Sequence[Child]) -> AbstractContextManager[Group]:
        return running_here(children)
