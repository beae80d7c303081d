"""What `--target auto` picks on each kind of machine, and what a target that cannot work says."""

import re
import sys

import pytest

from export.targets import best_target, target_versions
from runtime import BackendError
from runtime.backends.trt_library import wheel_cuda
from tests.support import gpu_doubles


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    return gpu_doubles.install(monkeypatch, tmp_path)


@pytest.mark.parametrize(
    ("capability", "driver", "tensorrt", "onnxruntime", "target"),
    [
        (89, 13000, 13, "13.0", "tensorrt"),
        (89, 13000, None, "13.0", "tensorrt-rtx"),
        (75, 13000, None, "13.0", "cuda"),  # a T4
        (90, 13000, None, "13.0", "cuda"),  # an H100
        (89, 12080, 13, "13.0", "cpu"),
        (89, 12080, 13, "12.8", "cuda"),
        (89, 12080, 12, "13.0", "tensorrt"),
        (87, 12060, 0, "13.0", "tensorrt"),  # a Jetson Orin
        (61, 13000, 12, "13.0", "cpu"),
        (61, 13000, 12, "12.8", "cuda"),
        (89, None, 13, "13.0", "cpu"),
    ],
)
def test_auto_picks_a_target_that_can_work(gpu, monkeypatch, caplog, capability, driver, tensorrt, onnxruntime, target):
    gpu.capability, gpu.driver, sys.modules["onnxruntime"].cuda_version = capability, driver, onnxruntime
    if tensorrt is not None:
        gpu_doubles.install_tensorrt(monkeypatch, gpu, cuda=tensorrt)
    assert best_target() == target
    assert ("ovdet[gpu-cu12]" in caplog.text) == bool(target == "cpu" and driver)


@pytest.mark.parametrize(
    ("capability", "driver", "installed", "words"),
    [
        (89, 12040, ("11.1.0", 13), "driver to 580 or later, or uninstall tensorrt, install ovdet[tensorrt-cu12]"),
        (89, 12040, None, "ovdet[tensorrt-cu12]"),
        (89, 13000, None, "ovdet[tensorrt]"),
        (87, 12060, None, "ovdet[tensorrt-system]"),
        (87, 12020, ("8.6.2", 0), "8.6.2 is too old"),
        (70, 12040, ("10.13.0", 12), "ovdet[gpu-cu12]"),
    ],
)
def test_a_failure_names_the_install_that_fixes_it(gpu, monkeypatch, capability, driver, installed, words):
    gpu.capability, gpu.driver = capability, driver
    if installed:
        gpu_doubles.install_tensorrt(monkeypatch, gpu, *installed)
    with pytest.raises(BackendError, match=re.escape(words)):
        target_versions("tensorrt")


def test_the_installed_wheel_tells_its_cuda(gpu):
    assert wheel_cuda("tensorrt-rtx") == 13


def test_a_gpu_that_is_not_there_is_refused(gpu):
    with pytest.raises(BackendError, match="no GPU number 2: the driver sees 2"):
        best_target(2)
