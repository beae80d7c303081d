import base64
import resource
import threading

import numpy as np
import pytest
from PIL import Image

from runtime import ImageError, Video
from runtime.cli.sources import find_sources
from tests.support.commands import lines
from tests.support.videos import UNEVEN, camera, write_video


@pytest.fixture
def clip(tmp_path, cat):
    return write_video(tmp_path / "clip.mkv", cat[:, :450].copy(), UNEVEN)


def test_a_video_is_annotated_and_resumes(detect, clip, tmp_path):
    arguments, out = [clip, "--jsonl", "out.jsonl", "--save", "out.mp4"], tmp_path / "out.jsonl"
    detect(*arguments)
    whole = out.read_text()
    assert [(each["frame"], each["time"]) for each in lines(out)] == list(enumerate(UNEVEN))
    assert [frame.time for frame in Video("out.mp4").frames()] == UNEVEN
    out.write_text("".join(whole.splitlines(True)[:2]))
    detect(*arguments, "--resume")
    assert out.read_text() == whole


def test_resuming_draws_a_stale_video_again(detect, clip, tmp_path):
    detect(clip, "--jsonl", "out.jsonl", "--save", "out.mp4")
    right = np.stack(list(Video("out.mp4")))
    detect(clip, "--threshold", "1", "--save", "out.mp4")
    assert (np.stack(list(Video("out.mp4"))) != right).any()
    detect(clip, "--jsonl", "out.jsonl", "--save", "out.mp4", "--resume")
    np.testing.assert_array_equal(list(Video("out.mp4")), right)


def test_a_cut_video_is_reported(detect, clip, tmp_path):
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size * 2 // 3])
    assert "damaged" in detect(clip, "--save", "out.mp4", status=1).stderr
    assert not (tmp_path / "out.mp4").exists()


@pytest.mark.parametrize("name", ["out.mp4", "out.mkv", "out.png"])
def test_a_full_disk_fails_and_keeps_the_earlier_copy(detect, clip, cat_file, tmp_path, name):
    source = cat_file if name == "out.png" else clip
    detect(source, "--save", name)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))
    try:
        result = detect(source, "--save", name, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"Cannot write {name}" in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_photos_and_videos_by_url(detect, server, clip, cat_file, tmp_path):
    (tmp_path / "no suffix é").write_bytes(cat_file.read_bytes())
    addresses = [f"{server.url}/{name}" for name in ("cat.png", "no suffix é", "missing.jpg", "clip.mkv")]
    assert "404" in detect(cat_file, *addresses, "--jsonl", "out.jsonl", "--save", "drawn", status=1).stderr
    local, named, unnamed, *frames = lines(tmp_path / "out.jsonl")
    assert local["detections"] == named["detections"] == unnamed["detections"] != [] and "frame" not in named
    assert [(each["frame"], each["time"]) for each in frames] == list(enumerate(UNEVEN))
    assert sorted(path.suffix for path in (tmp_path / "drawn").iterdir()) == [".jpg", ".jpg", ".mp4", ".png"]


def test_a_login_is_sent_and_never_shown(detect, server, cat_file):
    def guarded(request):
        if request.headers["Authorization"] == f"Basic {base64.b64encode(b'me:se@cret').decode()}":
            request.path = "/cat.png"
            return request.do_GET()
        request.send_response(401)
        request.send_header("WWW-Authenticate", 'Basic realm="camera"')
        request.end_headers()

    server.routes["/still"] = guarded
    result = detect(server.url.replace("//", "//me:se%40cret@") + "/still", "--save", "out.jpg")
    assert result.stdout.startswith(f"{server.url}/still: ") and Image.open("out.jpg").size == (451, 300)
    with pytest.raises(ImageError, match="401") as raised:
        detect(server.url.replace("//", "//me:mistaken@") + "/still")
    assert "mistaken" not in str(raised.value)


def test_two_live_sources_are_read_together(detect, server, cat, tmp_path):
    out, both = tmp_path / "out.jsonl", threading.Event()

    def pictures():
        for _ in range(600):
            yield cat
            if out.exists() and all(f"channel={channel}" in out.read_text() for channel in (1, 2)):
                return both.set()
            server.ending.wait(0.05)

    server.routes |= {f"/live?channel={channel}": camera(pictures()) for channel in (1, 2)}
    addresses = [server.url + route for route in server.routes]
    result = detect(*addresses, "--jsonl", out, "--save", "drawn", "--reconnect", 0, status=1)
    assert both.is_set() and result.stderr.count("Lost") == 2
    assert {each["source"] for each in lines(out)} == set(addresses)
    assert sum(len(list(Video(path))) for path in (tmp_path / "drawn").iterdir()) == len(lines(out))


def test_cameras_and_streams_get_names_of_their_own():
    found = find_sources(["0", "/dev/video0", "rtsp://camera.example/?key=a", "rtsp://camera.example/?key=b"], None)
    assert [each.name for each in found] == ["camera 0", "rtsp://camera.example/", "rtsp://camera.example/#2"]
