import subprocess
import sys

FIRST_USE = """
import threading
from concurrent.futures import ThreadPoolExecutor
from runtime.backends.libraries import import_openvino

def first_use(_):
    kind = import_openvino().Type.f32
    barrier.wait()
    return kind.to_dtype()

barrier = threading.Barrier(8)
assert list(ThreadPoolExecutor(8).map(first_use, range(8))) == ["float32"] * 8
"""


def test_threads_that_first_use_openvino_together_do_not_deadlock():
    for _ in range(8):  # the race is lost in about every other process
        assert subprocess.run([sys.executable, "-c", FIRST_USE], timeout=60).returncode == 0


HOST = """
import sys
from types import SimpleNamespace
from runtime.backends.libraries import import_openvino

import_openvino()
assert not any("telemetry" in name or "tools.ovc" in name for name in sys.modules)

sys.modules["openvino.tools.ovc"] = SimpleNamespace(convert_model="converter")  # the real one would report this test
import openvino
from openvino import convert_model

assert convert_model == openvino.convert_model == "converter" and not hasattr(openvino, "no_such_name")
"""


def test_the_host_keeps_openvinos_converter_and_nothing_is_reported_until_it_asks():
    subprocess.run([sys.executable, "-c", HOST], timeout=60, check=True)
