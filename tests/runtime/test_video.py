import threading
import time

import av
import numpy as np
import pytest

from runtime import ImageError, Video
from runtime.media import urls
from runtime.media.writing import VideoWriter, read_mark
from tests.support.videos import UNEVEN, camera, write_video

EVEN = [index / 25 for index in range(20)]


@pytest.fixture(scope="module")
def small(cat):
    return np.ascontiguousarray(cat[:288:2, :448:2])


def times(source):
    return [frame.time for frame in Video(source).frames()]


def grey(level):
    return np.full((48, 64, 3), level, np.uint8)


def test_a_tag_that_is_not_utf_8_does_no_harm(small, tmp_path):
    content = (path := write_video(tmp_path / "old.avi", small, EVEN)).read_bytes()
    assert b"Lavf" in content
    path.write_bytes(content.replace(b"Lavf", "Café".encode("cp1252")))
    np.testing.assert_allclose(times(path), EVEN)


@pytest.mark.parametrize(
    ("name", "stamps", "options"),
    [
        ("a.mkv", UNEVEN, {}),
        ("a.webm", UNEVEN, {"codec": "libvpx"}),
        ("12:30 é.mp4", UNEVEN, {}),
        ("a.mp4", EVEN, {"audio_seconds": 4}),
        ("a.mkv", EVEN, {"audio_seconds": 4}),
        ("a.mp4", EVEN, {"movflags": "frag_keyframe+empty_moov"}),
        ("a.MTS", EVEN, {}),
        ("a.flv", EVEN, {}),
        ("a.h264", EVEN, {}),
        ("a.avi", EVEN, {"codec": "mpeg4"}),
        ("a.avi", EVEN, {}),
        ("a.wmv", EVEN, {"codec": "wmv2"}),
        ("a.mpg", EVEN, {"codec": "mpeg2video"}),
    ],
)
def test_healthy_files_give_every_frame_with_its_time(small, tmp_path, name, stamps, options):
    frames = list(Video(write_video(tmp_path / name, small, stamps, **options)).frames())
    assert [frame.number for frame in frames] == list(range(len(stamps)))
    np.testing.assert_allclose([frame.time for frame in frames], stamps, atol=0.025)
    assert np.abs(frames[0].pixels - small.astype(int)).mean() < 6


def test_a_video_trimmed_without_encoding_is_healthy(small, tmp_path):
    with av.open(write_video(tmp_path / "a.mp4", small, EVEN)) as whole, av.open(tmp_path / "b.mp4", "w") as trimmed:
        stream = trimmed.add_stream_from_template(whole.streams.video[0])
        for packet in list(whole.demux())[:-1]:
            early = round(EVEN[6] / packet.time_base)  # frames before time 0 stay in the file, and are not shown
            packet.pts, packet.dts, packet.stream = packet.pts - early, packet.dts - early, stream
            trimmed.mux(packet)
    np.testing.assert_allclose(times(tmp_path / "b.mp4"), EVEN[:14])


def test_time_goes_on_through_joined_recordings(small, tmp_path):
    (tmp_path / "b.ts").write_bytes(write_video(tmp_path / "a.ts", small, EVEN).read_bytes() * 2)
    np.testing.assert_allclose(times(tmp_path / "b.ts"), np.arange(40) / 25, atol=1e-3)


def test_a_phones_rotation_is_applied(small, tmp_path):
    first = next(iter(Video(write_video(tmp_path / "a.mp4", np.rot90(small).copy(), EVEN, rotation=-90))))
    assert np.abs(first - small.astype(int)).mean() < 6


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", {"movflags": "faststart"}), ("a.mp4", {}), ("a.mkv", {}), ("a.avi", {"codec": "mpeg4"})],
)
def test_a_cut_file_is_damaged(small, tmp_path, name, options):
    path = write_video(tmp_path / name, small, EVEN, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(ImageError, match="damaged"):
        times(path)


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv", ".avi"])
def test_written_videos_are_h264_with_each_frames_time(cat, tmp_path, suffix):
    writer = VideoWriter(path := tmp_path / f"out{suffix}", 25, "abc")
    for seconds in UNEVEN:
        writer.write(cat, seconds)
    assert not path.exists()
    writer.finish(True)
    with av.open(path) as file:
        assert (file.streams.video[0].name, file.streams.video[0].codec_context.pix_fmt) == ("h264", "yuv420p")
    np.testing.assert_allclose(times(path), UNEVEN, atol=0.025 if suffix == ".avi" else 0)
    assert np.abs(next(iter(Video(path)))[:, :451] - cat.astype(int)).mean() < 3.5
    assert read_mark(path) == "abc" and list(tmp_path.iterdir()) == [path]


def test_a_file_by_http_gives_every_frame(server, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(480, 640, 3), dtype=np.uint8)  # too large for any buffer
    write_video(tmp_path / "a.mp4", noise, UNEVEN)
    assert times(f"{server.url}/a.mp4") == UNEVEN


def test_a_finished_playlist_gives_every_frame(server, small, tmp_path):
    write_video(tmp_path / "a.m3u8", small, [index / 25 for index in range(60)])
    assert len(times(f"{server.url}/a.m3u8")) == 60


def test_a_live_source_gives_its_newest_frame(server):
    first_seen, sent = threading.Event(), threading.Event()

    def pictures():
        while not first_seen.wait(0.01):
            yield grey(0)
        yield from map(grey, range(10, 201, 10))
        sent.set()

    server.routes["/live"] = camera(pictures(), lambda _: server.ending.wait())
    with Video(f"{server.url}/live") as video:
        frames = iter(video)
        assert video.live and next(frames).max() < 3
        first_seen.set()
        assert sent.wait(30)
        time.sleep(1)
        assert abs(next(frames).mean() - 200) < 3


def test_a_dropped_stream_is_reconnected_and_then_given_up(server):
    second = camera([grey(200)] * 10)
    server.routes["/live"] = camera([grey(50)] * 10, lambda _: server.routes.update({"/live": second}))
    frames = []
    with pytest.raises(ImageError, match=r"not back within 1\.5 seconds.*503"):
        frames.extend(Video(f"{server.url}/live", reconnect=1.5).frames())
    assert {round(frame.pixels.mean(), -1) for frame in frames} == {50, 200}
    assert [frame.number for frame in frames] == list(range(len(frames))) and frames[-1].time > frames[0].time == 0


def test_a_stalled_stream_fails(server, monkeypatch):
    monkeypatch.setattr(urls, "TIMEOUT_SECONDS", 1)
    server.routes["/live"] = camera([grey(50)] * 10, lambda _: server.ending.wait())
    with pytest.raises(ImageError, match=r"Lost .* timed out"):
        list(Video(f"{server.url}/live", reconnect=0))


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("rtsp://me:p@ss/word@camera.example:8554/door?token=secret", "rtsp://camera.example:8554/door"),
        ("rtsp://camera.example/door?channel=2&pwd=123", "rtsp://camera.example/door?channel=2"),
        (
            "rtsp://camera.example/user=me&password=secret&channel=1",
            "rtsp://camera.example/user=me&password=&channel=1",
        ),
        ("https://photos.example/cat@2x.png", "https://photos.example/cat@2x.png"),
    ],
)
def test_names_hold_no_secret(address, name):
    assert urls.Url(address).name == name


def test_other_query_values_are_hidden_and_still_told_apart():
    names = {urls.Url(f"rtsp://camera.example/?view={value}").name for value in ("garden", "garage")}
    assert len(names) == 2 and not any("gar" in name for name in names)
