"""`ovdet doctor`."""

import platform
from contextlib import closing, suppress
from importlib.metadata import PackageNotFoundError, version

import typer

from runtime.backends import BACKENDS, open_backend
from runtime.backends.libraries import cpu_name
from runtime.bundle import Bundle
from runtime.cli.options import BackendOption, BundleOption, DeviceOption
from runtime.errors import BackendError, OvdetError
from runtime.gpu import Gpu

_LIBRARIES = (
    *("ovdet", "numpy", "numba", "openvino", "onnxruntime", "onnxruntime-gpu"),
    *("tensorrt", "tensorrt-cu12", "tensorrt-rtx", "pycuda", "cuda-bindings", "torch"),
)


def doctor(bundle: BundleOption = None, backend: BackendOption = "auto", device: DeviceOption = 0) -> None:
    """Report the drivers, libraries and bundle, and check every graph's numbers on this machine."""
    typer.echo(f"Python {platform.python_version()} on {platform.platform()}, {cpu_name()}")
    try:
        typer.echo(f"GPU: {Gpu(device)}")
    except BackendError as error:
        typer.echo(f"GPU: none. {error}")
    installed = []
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            installed.append(f"{library} {version(library)}")
    typer.echo(f"Libraries: {', '.join(installed)}")

    opened = Bundle.open(bundle)
    typer.echo(f"Bundle: {opened.folder}, built for {opened.target}")
    for name, kind in BACKENDS.items():
        try:
            with closing(kind(opened, device)) as available:
                typer.echo(f"Backend {name}: {available.machine}")
        except BackendError as error:
            typer.echo(f"Backend {name}: unavailable. {error}")

    failed = False
    with closing(open_backend(opened, backend, device)) as chosen, chosen.lane() as lane:
        typer.echo(f"Probes on {chosen.name}:")
        for part in opened.parts.values():
            for name, graph in part.graphs.items():
                try:
                    for file in part.checksums:
                        opened.file(part, file)
                    verdict = f"ok, error {chosen.check(name, lane):.2g} of {graph.tolerance:.2g} allowed"
                except OvdetError as error:
                    failed, verdict = True, f"FAILED. {error}"
                typer.echo(f"  {name} ({graph.precision}, {part.checkpoint}): {verdict}")
    raise typer.Exit(int(failed))
