"""The TensorRT backend, for both TensorRT and TensorRT-RTX."""

import os
from contextlib import suppress
from typing import Any

from runtime.backends.cuda_buffers import CudaBackend, CudaLane, Launch
from runtime.backends.trt_library import TENSORRT_TARGETS, import_tensorrt, tensorrt_extra, tensorrt_logger
from runtime.bundle import Bundle, Part, digest
from runtime.bundle.engines import engine_name, engine_sets, fitting_set
from runtime.cache import cache_folder
from runtime.errors import BackendError
from runtime.gpu import Gpu


def engine_targets(bundle: Bundle) -> list[str]:
    """The libraries that the bundle has engines for, best first."""
    made = {name for part in bundle.parts.values() for each in engine_sets(bundle, part) for name in each.versions}
    return [target for target in TENSORRT_TARGETS if target in made]


def _compile_command(bundle: Bundle, target: str) -> str:
    return f'ovdet compile --bundle "{bundle.folder}" --target {target}'


class _KernelCache:
    """TensorRT-RTX compiles an engine's kernels for each context, unless it is given those of an earlier one."""

    def __init__(self, engine: Any, strategy: Any, key: str) -> None:
        self.config, self._file, self._saved = engine.create_runtime_config(), cache_folder() / "kernels" / key, 0
        self.config.set_execution_context_allocation_strategy(strategy)
        self._cache = self.config.create_runtime_cache()
        with suppress(OSError):
            if self._cache.deserialize(content := self._file.read_bytes()):  # it refuses a damaged or foreign one
                self._saved = len(content)
        self.config.set_runtime_cache(self._cache)

    def save(self) -> None:
        if len(content := bytes(self._cache.serialize())) != self._saved:
            self._saved = len(content)
            with suppress(OSError):  # on a read-only file system, each process compiles
                self._file.parent.mkdir(parents=True, exist_ok=True)
                partial = self._file.with_suffix(f".{os.getpid()}")
                partial.write_bytes(content)
                partial.replace(self._file)


class TensorRtBackend(CudaBackend):
    name = "tensorrt"

    def __init__(self, bundle: Bundle, device: int = 0, threads: int = 0, targets: list[str] | None = None) -> None:
        if not (targets := targets or engine_targets(bundle)):
            fix = bundle.build_command("--target tensorrt")
            raise BackendError(
                f"The bundle was built for {bundle.target} and has no TensorRT engines. "
                f"Make them with: {fix if bundle.target == 'cpu' else _compile_command(bundle, 'tensorrt')}"
            )
        gpu, reasons = Gpu(device, "tensorrt"), []
        for target in targets:
            try:
                self._trt, self._target = import_tensorrt(target, gpu), target
                self._sets = {part.folder: self._fitting(bundle, part, gpu) for part in bundle.parts.values()}
                break
            except BackendError as error:
                reasons.append(str(error))
        else:
            raise BackendError(" ".join(reasons))
        super().__init__(bundle, device, threads, tensorrt_extra(gpu) if target == "tensorrt" else target)
        self.machine = f"{target} {self._trt.__version__}, {self.machine}"
        self._strategy = self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        with self.failures("setting up"), self.current():
            self._runtime = self._trt.Runtime(tensorrt_logger(self._trt))

    def _fitting(self, bundle: Bundle, part: Part, gpu: Gpu) -> Part:
        target, version = self._target, self._trt.__version__
        if found := fitting_set(bundle, part, target, version, gpu.name):
            return found
        made = [
            " ".join(f"{key} {value}" for key, value in each.versions.items() if key in (*TENSORRT_TARGETS, "gpu"))
            for each in engine_sets(bundle, part)
        ]
        raise BackendError(
            f"The part {part.folder} has engines for {', '.join(made) or 'no GPU'}, and this is {target} {version} on "
            f"{gpu.name}. Add them with: {_compile_command(bundle, target)}"
        )

    def _load(self, graph: str) -> tuple[Any, _KernelCache | None]:
        engines = self._sets[self.bundle.part_of(graph).folder]
        name = engine_name(engines, graph)
        with self.current():
            engine = self._runtime.deserialize_cuda_engine(self.bundle.file(engines, name).read_bytes())
            if engine is None:
                fix = _compile_command(self.bundle, self._target)
                raise BackendError(f"The engine {graph!r} does not load on {self.machine}. Run: {fix} --force")
            if self._target == "tensorrt":
                return engine, None
            return engine, _KernelCache(engine, self._strategy, digest(engines.checksums[name], self.machine))

    def bind(self, lane: CudaLane, graph: str, addresses: dict[str, int]) -> Launch:
        # A captured CUDA graph relies on its context's state, so each step has a context of its own.
        engine, kernels = self.model(graph)
        with self._lock:
            context = engine.create_execution_context(kernels.config if kernels else self._strategy)
            if context is None:
                raise BackendError(f"TensorRT cannot make a context for {graph!r}. The GPU may be out of memory.")
            if kernels:
                kernels.save()
        for port, address in addresses.items():
            if not context.set_tensor_address(port, address):
                raise BackendError(f"TensorRT refused the address of {port!r} in {graph!r}.")
        size, scratch = engine.device_memory_size_v2, 0
        lane.reserve_scratch(size)

        def launch() -> None:
            nonlocal scratch
            if scratch != lane.scratch:
                context.set_device_memory(scratch := lane.scratch, size)
            if not context.execute_async_v3(lane.stream.handle):
                raise BackendError(f"TensorRT failed to run {graph!r}; its own message is above.")

        return launch

    def _release(self, lanes: list[CudaLane]) -> None:
        with self.current():
            super()._release(lanes)
            del self._runtime  # it must outlive its engines
