"""`ovdet compile`."""

from typing import Annotated, Literal

from typer import Option

from runtime.backends.compiling import compile_bundle
from runtime.bundle import Bundle
from runtime.bundle.leases import lease
from runtime.cli.options import BundleOption, DeviceOption


def compile_engines(
    bundle: BundleOption = None,
    target: Annotated[Literal["tensorrt", "tensorrt-rtx"], Option(help="The library to compile with.")] = "tensorrt",
    device: DeviceOption = 0,
    force: Annotated[bool, Option("--force", help="Compile parts that have engines for this machine too.")] = False,
) -> None:
    """Add TensorRT engines for this machine's GPU to a bundle that was built with --target cuda, and check them."""
    opened = Bundle.open(bundle)
    with lease(opened.folder / part.folder for part in opened.parts.values()):
        compile_bundle(opened, target, device, force)
