"""What every backend does. The pipeline is written against this file alone."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from queue import LifoQueue
from typing import Any, ClassVar, NamedTuple

import numpy as np

from runtime.bundle import Bundle, Port, digest
from runtime.bundle.probe import Arrays, load_probe, probe_error
from runtime.cache import cache_folder
from runtime.errors import BackendError, OvdetError
from runtime.media.picture import Picture, Pixels


class Step(NamedTuple):
    """One run of a graph. A port reads or writes the tensor of its own name, unless `renames` gives another."""

    graph: str
    renames: tuple[tuple[str, str], ...] = ()

    def tensor(self, port: str) -> str:
        return next((tensor for name, tensor in self.renames if name == port), port)

    def for_chunk(self, chunk: int, *ports: str) -> "Step":
        """This step with the tensors "<port>/<chunk>" at those ports."""
        return self._replace(renames=tuple((port, f"{port}/{chunk}") for port in ports))


class Plan(NamedTuple):
    """Steps that run back to back, and the tensors that come from the host and go back to it.

    `inputs` and `outputs` exist for one run only. Every other tensor stays in the lane for later plans.
    """

    steps: tuple[Step, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass
class Program:
    """A plan made ready for one lane."""

    plan: Plan
    ports: dict[str, Port]  # every tensor that the plan touches
    state: Any = None  # whatever the lane prepared


class Lane(ABC):
    """One frame's working memory. One thread uses a lane at a time."""

    def __init__(self, backend: "Backend") -> None:
        self.backend = backend
        self._programs: dict[Plan, Program] = {}
        self.held: Arrays = {}
        self._used: dict[Plan, None] = {}  # the plans that calls have run, without those of probes

    def hold(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Keep arrays that never change as tensors. Holding the same array objects again costs nothing."""
        for name, array in arrays.items():
            if self.held.get(name) is not array:
                self.held.pop(name, None)
                with self.backend.failures(f"the upload of {name}"):
                    self._store(name, np.ascontiguousarray(array))
                self.held[name] = array

    def run(self, plan: Plan, *inputs: Pixels) -> list[np.ndarray]:
        """Run `plan` on its inputs. The caller owns the arrays that come back."""
        if plan not in self._used:
            for step in plan.steps:
                self.backend.verify(step.graph, self)
            self._used[plan] = None
        return self.run_unverified(plan, *inputs)

    def run_unverified(self, plan: Plan, *inputs: Pixels) -> list[np.ndarray]:
        with self.backend.failures(plan):
            program = self._programs.get(plan) or self._compile(plan)
            for name, array in zip(plan.inputs, inputs, strict=True):
                if (array.shape, array.dtype) != program.ports[name]:
                    raise BackendError(f"{name} must be {program.ports[name]}, not {array.shape} {array.dtype}.")
            return self._execute(program, inputs)

    def _compile(self, plan: Plan) -> Program:
        program = Program(plan, {})
        for step in plan.steps:
            graph = self.backend.bundle.graph(step.graph)
            for name, port in (graph.inputs | graph.outputs).items():
                if program.ports.setdefault(step.tensor(name), port) != port:
                    raise BackendError(f"{step.graph} needs {name} as {port}, but another graph differs.")
        program.state = self._prepare(program)
        self._programs[plan] = program
        return program

    @abstractmethod
    def _store(self, name: str, array: np.ndarray) -> None:
        """Make `array` the value of a tensor."""

    @abstractmethod
    def _prepare(self, program: Program) -> Any:
        """Do all the loading and allocating that the program needs."""

    @abstractmethod
    def _execute(self, program: Program, inputs: tuple[Pixels, ...]) -> list[np.ndarray]:
        """Run the program and return copies of its outputs."""


class Backend(ABC):
    """Runs a bundle's graphs. The constructor raises BackendError, naming what is missing, if it cannot."""

    name: ClassVar[str]
    lanes = 2  # two let one frame's host work overlap another's inference
    preload: ClassVar[bool] = False  # whether an Engine prepares every lane before its first call
    machine: str  # the library version and hardware that results depend on

    def __init__(self, bundle: Bundle, device: int = 0, threads: int = 0) -> None:
        self.bundle, self.device, self.threads = bundle, device, threads
        self._models: dict[str, Any] = {}
        self._verified: set[str] = set()
        self._lock = threading.RLock()
        self._closed = False
        self._free: LifoQueue[Lane | None] = LifoQueue()
        for _ in range(self.lanes):
            self._free.put(None)

    @contextmanager
    def lane(self) -> Iterator[Lane]:
        """Borrow a lane, waiting for one if all are in use."""
        lane = self._free.get()
        try:
            if self._closed:
                raise BackendError("This Engine is closed. Make a new one.")
            if lane is None:
                with self.failures("setting up"):
                    lane = self._new_lane()
            yield lane
        finally:
            self._free.put(lane)

    def placed(self, picture: Picture) -> Picture:
        """The picture in the form in which this backend resizes it."""
        return picture

    def expect(self, calls: int) -> None:  # noqa: B027
        """Hear that so many calls are about to start together."""

    def finish_loading(self, lanes: list[Lane]) -> None:  # noqa: B027
        """Called once a backend that preloads has run, on every lane, what its calls will run."""

    def model(self, graph: str) -> Any:
        """The loaded form of a graph, which all lanes share."""
        with self._lock:
            if graph not in self._models:
                self._models[graph] = self._load(graph)
            return self._models[graph]

    def probe(self, graph: str, lane: Lane) -> tuple[float, str]:
        """Run a graph's stored input. Returns the error against the fp32 answer, and the worst output."""
        inputs, expected = load_probe(self.bundle.graph_file(graph, ".probe.npz"))
        described = self.bundle.graph(graph)
        plan = Plan((Step(graph),), tuple(inputs), tuple(described.outputs))
        actual = dict(zip(plan.outputs, lane.run_unverified(plan, *inputs.values()), strict=True))
        return probe_error(expected, actual, described.ranked)

    def check(self, graph: str, lane: Lane) -> float:
        """Probe a graph, and raise unless it is right. Returns the error."""
        described, (error, output) = self.bundle.graph(graph), self.probe(graph, lane)
        if not error <= described.tolerance:
            found = "NaN or infinity" if np.isinf(error) else f"an error of {error:.3g}"
            raise BackendError(
                f"The {described.precision} graph {graph!r} gives wrong numbers on {self.machine}: "
                f"{found} in {output!r}, where {described.tolerance:.3g} is allowed. Rebuild on this "
                f"machine with: {self.bundle.build_command('--force')} (or add --precision fp32)"
            )
        return error

    def verify(self, graph: str, lane: Lane) -> None:
        """Check a graph the first time that it is used with this backend on this machine."""
        with self._lock:
            if graph in self._verified:
                return
            contents = self.bundle.graph(graph), self.bundle.part_of(graph).checksums
            passed = cache_folder() / "probes" / digest(self.name, self.machine, graph, contents)
            if not os.access(passed, os.F_OK):
                self.check(graph, lane)
                with suppress(OSError):  # on a read-only file system, each process checks
                    passed.parent.mkdir(parents=True, exist_ok=True)
                    passed.touch()
            self._verified.add(graph)

    @contextmanager
    def failures(self, work: str | Plan) -> Iterator[None]:
        """Report a library's own exceptions as BackendError."""
        try:
            yield
        except OvdetError:
            raise
        except Exception as error:
            what = work if isinstance(work, str) else ", ".join(dict.fromkeys(each.graph for each in work.steps))
            raise BackendError(f"The {self.name} backend failed in {what}: {error}") from error

    def close(self) -> None:
        """Wait for the calls in progress, then free everything. Later calls raise."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        lanes = [lane for _ in range(self.lanes) if (lane := self._free.get())]
        try:
            self._release(lanes)
        finally:
            for _ in range(self.lanes):
                self._free.put(None)

    def _release(self, lanes: list[Any]) -> None:
        for lane in lanes:
            vars(lane).clear()
        self._models.clear()

    @abstractmethod
    def _load(self, graph: str) -> Any: ...

    @abstractmethod
    def _new_lane(self) -> Lane: ...
