"""Lets calls that reach the same plan at the same time share one launch.

A graph that takes a frame may have a twin, "<graph>_batch", with each port once for every slot: "<port>@<slot>".
A batch is an ordinary plan that starts with the twin, and it runs on a lane that belongs to no call.
"""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from runtime.backends.contract import Plan, Step
from runtime.bundle import Bundle, Port
from runtime.media.picture import Pixels

if TYPE_CHECKING:
    from runtime.backends.gpu_base import GpuLane

PATIENCE = 0.003  # seconds that a batch waits for its next call, while other calls are in progress
_START = 0.02  # seconds that the first batch of a list waits for its threads to start


def twin(graph: str) -> str:
    return f"{graph}_batch"


def in_slot(name: str, slot: int) -> str:
    return f"{name}@{slot}"


class _Batched(NamedTuple):
    plan: Plan
    held: list[str]  # the tensors that each call's lane must hold, such as its vocabulary
    kept: dict[str, Port]  # the tensors that the plan leaves in each call's lane


def _batched(bundle: Bundle, plan: Plan) -> _Batched | None:
    first, *rest = plan.steps
    if first.renames or not (batch := bundle.part_of(first.graph).graphs.get(twin(first.graph))):
        return None
    slots, steps, held = range(batch.frames), [Step(twin(first.graph))], []
    written: dict[str, Port] = {}
    for step in plan.steps:
        graph = bundle.graph(step.graph)
        held += [name for name in map(step.tensor, graph.inputs) if name not in (*plan.inputs, *written)]
        written |= {step.tensor(port): each for port, each in graph.outputs.items()}
    for step in rest:  # step by step, so that the plan for more classes only adds to the one for fewer
        ports = bundle.graph(step.graph).inputs | bundle.graph(step.graph).outputs
        steps += [Step(step.graph, tuple((each, in_slot(step.tensor(each), slot)) for each in ports)) for slot in slots]
    inputs, outputs = (tuple(in_slot(name, slot) for name in names for slot in slots) for names in plan[1:])
    kept = {name: port for name, port in written.items() if name not in plan.outputs}
    return _Batched(Plan(tuple(steps), inputs, outputs), held, kept)


@dataclass
class _Call:
    lane: "GpuLane"
    inputs: Sequence[Pixels]
    arrived: float = field(default_factory=time.monotonic)
    outputs: "Future[list[np.ndarray] | None]" = field(default_factory=Future)


class Batcher:
    """The first call to reach a plan gathers the others, and runs the batch in its own thread."""

    def __init__(self, size: int, lanes: list["GpuLane"]) -> None:
        self.size, self.lanes, self._idle, self._backend = size, lanes, list(lanes), lanes[0].backend
        self._fewest = max(2, size // 4 + 1)  # a batch costs the same however full it is, so fewer go one by one
        self._plans: dict[Plan, _Batched | None] = {}
        self._forming: dict[Plan, list[_Call]] = {}
        self._expected, self._expected_until = 0, 0.0
        self._changed = threading.Condition()

    def load(self, example: "GpuLane") -> None:
        """Run a batch of each plan that `example` has run, on every lane."""
        for plan, ports in example.used():
            if batched := self._for(example, plan):
                call = _Call(example, [np.zeros(*ports[name]) for name in plan.inputs])
                for lane in self.lanes:
                    self._launch(lane, batched, [call])

    def expect(self, calls: int) -> None:
        with self._changed:
            self._expected, self._expected_until = min(calls, self.size), time.monotonic() + _START

    def run(self, lane: "GpuLane", plan: Plan, inputs: Sequence[Pixels]) -> list[np.ndarray] | None:
        """The plan's outputs, or None if the caller should run it alone."""
        if not (batched := self._for(lane, plan)):
            return None
        with self._changed:
            calls = self._forming.setdefault(plan, [])
            calls.append(call := _Call(lane, inputs))
            self._expected -= 1
            if len(calls) == self.size:
                del self._forming[plan]
            self._changed.notify_all()
        if call is not calls[0]:
            return call.outputs.result()
        results: Sequence[list[np.ndarray] | None] = []
        try:
            if shared := self._gather(plan, calls):
                try:
                    results = self._launch(shared, batched, calls)
                finally:
                    with self._changed:
                        self._idle.append(shared)
                        self._changed.notify_all()
        finally:  # if the batch fails, only this call does, and the others run alone
            for slot, each in enumerate(calls):
                each.outputs.set_result(results[slot] if results else None)
        return call.outputs.result()

    def _for(self, lane: "GpuLane", plan: Plan) -> _Batched | None:
        if plan not in self._plans:
            self._plans[plan] = _batched(self._backend.bundle, plan)
        batched = self._plans[plan]
        return batched if batched and all(name in lane.held for name in batched.held) else None

    def _gather(self, plan: Plan, calls: list[_Call]) -> "GpuLane | None":
        """Wait until the batch is as full as it will get. Returns a lane for it, if it is worth one."""
        with self._changed:
            try:
                while True:
                    if len(calls) < self.size and (left := self._deadline(calls) - time.monotonic()) > 0:
                        self._changed.wait(left)
                    elif len(calls) < self._fewest:
                        return None
                    elif self._idle:
                        return self._idle.pop()
                    else:
                        self._changed.wait()
            finally:
                if self._forming.get(plan) is calls:
                    del self._forming[plan]

    def _deadline(self, calls: list[_Call]) -> float:
        busy, waiting = self._backend.busy, sum(map(len, self._forming.values()))
        others = calls[-1].arrived + PATIENCE if busy > waiting and busy >= self._fewest else 0
        return max(others, self._expected_until if self._expected > 0 else 0)

    def _launch(self, lane: "GpuLane", batched: _Batched, calls: list[_Call]) -> list[list[np.ndarray]]:
        slots = list(enumerate(calls + calls[:1] * (self.size - len(calls))))
        lane.hold({in_slot(name, slot): each.lane.held[name] for name in batched.held for slot, each in slots})
        inputs = [each.inputs[index] for index in range(len(calls[0].inputs)) for _, each in slots]
        outputs = lane.run(batched.plan, *inputs)
        lane.copy_out(
            (in_slot(name, slot), each.lane, name, port)
            for name, port in batched.kept.items()
            for slot, each in enumerate(calls)
        )
        return [outputs[slot :: self.size] for slot in range(len(calls))]
