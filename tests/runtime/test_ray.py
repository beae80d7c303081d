import json
import os
import signal

import pytest

from runtime.ray_data import Detector, detect_dataset


def test_every_image_comes_out_once_when_a_worker_is_killed(tiny_bundle, tiny_engine, cat_file, tmp_path, monkeypatch):
    killed = tmp_path / "killed"

    class Doomed(Detector):
        """The first worker to meet the ninth image dies, in the middle of the run."""

        def __call__(self, batch):
            if 8 in batch["id"] and not killed.exists():
                killed.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(batch)

    monkeypatch.setattr("runtime.ray_data.Detector", Doomed)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps Ray on loopback, on every system
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # without one, Ray asks cloud metadata services
    ray = pytest.importorskip("ray")
    rows = [{"id": index, "bytes": b"junk" if index == 3 else cat_file.read_bytes()} for index in range(16)]
    ray.init("local", num_cpus=3, include_dashboard=False, object_store_memory=10**8)
    try:
        dataset = ray.data.from_items(rows, override_num_blocks=8)
        settings = {"bundle": str(tiny_bundle), "preset": tiny_engine.preset.name}
        results = detect_dataset(dataset, ["dog", "cat"], actors=2, batch_size=2, engine=settings).take_all()
    finally:
        ray.shutdown()
    expected = tiny_engine.detect(cat_file, ["dog", "cat"])
    assert killed.exists() and len(expected)
    assert sorted(row["id"] for row in results) == list(range(16))
    for row in results:
        if row["id"] == 3:
            assert "Cannot read" in row["error"]
        else:
            assert [each["label"] for each in json.loads(row["detections"])["detections"]] == expected.labels
