import numpy as np
import pytest

from runtime import Detections, Engine, InputError, Video
from runtime.media.writing import VideoWriter
from runtime.results.tracking import Tracker
from tests.support.commands import lines
from tests.support.videos import camera, write_video


def frame(*objects, score=0.3):
    """Each object is its left edge and its class."""
    boxes = np.float32([[left, 20, left + 50, 90] for left, _ in objects]).reshape(-1, 4)
    class_ids = np.array([class_id for _, class_id in objects], np.int64)
    return Detections(boxes, np.full(len(boxes), score, np.float32), class_ids, ["cat"] * len(boxes), (640, 120))


def ids(frames):
    tracker = Tracker()
    return [tracker.tracked(each).track_ids.tolist() for each in frames]


@pytest.mark.parametrize("score", [0.0, 0.3, 1.0])
def test_objects_keep_their_ids_from_the_first_frame_and_after_they_cross(score):
    frames = [frame((10 * step, 0), (295 - 10 * step, 0), score=score) for step in range(30)]
    found = ids(frames)
    assert found[:14] == found[16:] == [[1, 2]] * 14  # in between, the two boxes are nearly one


def test_an_id_outlasts_a_short_gap_and_is_never_given_again():
    seen = [frame((10, 0))]
    found = ids(seen + [frame()] * 20 + seen + [frame()] * 40 + seen)
    assert [each for each in found if each] == [[1], [1], [2]]


def test_classes_do_not_share_tracks():
    assert ids([frame((10, 0)), frame((10, 1), (10, 0)), frame((10, 1))]) == [[1], [2, 1], [2]]


def test_ids_go_wherever_detections_go():
    plain, picture = frame((10, 0), (200, 0)), np.zeros((120, 640, 3), np.uint8)
    found = Tracker().tracked(plain)
    assert found[[1]].track_ids.tolist() == found[[1]].to_supervision().tracker_id.tolist() == [2]
    assert [each["track_id"] for each in found.to_dict()["detections"]] == [1, 2]
    assert plain[[1]].track_ids is None and found.draw(picture).tobytes() != plain.draw(picture).tobytes()


@pytest.fixture
def clip(tmp_path, cat):
    return write_video(tmp_path / "clip.mkv", cat[:, :450].copy(), [step / 25 for step in range(6)])


def test_each_stream_has_its_own_tracks(engine, clip):
    for _ in range(2):
        results = engine.stream(Video(clip), ["cat"], threshold=0, max_detections=1, track=True)
        assert [each.track_ids.tolist() for each in results] == [[1]] * 6


def track_ids(path):
    return [[one["track_id"] for one in each["detections"]] for each in lines(path)]


def test_each_video_has_its_own_tracks(detect, clip, cat, cat_file, tmp_path):
    other = write_video(tmp_path / "other.mkv", cat[:100, :100].copy(), [0])
    detect(clip, other, "--track", "--jsonl", "out.jsonl", "--save", "tracked")
    assert track_ids(tmp_path / "out.jsonl") == [[1]] * 7
    detect(clip, "--save", "plain.mp4")
    assert (np.stack(list(Video("plain.mp4"))) != np.stack(list(Video("tracked/clip.mkv.mp4")))).any()
    with pytest.raises(InputError, match="all photos"):
        detect(cat_file, "--track")
    with pytest.raises(InputError, match="cannot be resumed"):
        detect(clip, "--jsonl", "out.jsonl", "--resume")


@pytest.mark.parametrize(("kept", "searched"), [([0, 1, 2, 3], 2), ([0, 2, 3], 5)])
def test_a_resumed_video_keeps_its_ids(detect, tmp_path, monkeypatch, kept, searched):
    """The detector is replaced by one that reads a frame's number from its brightness."""
    script = [frame((10, 0)), frame((300, 0), (15, 0)), frame((305, 0)), frame(), frame((310, 0)), frame((500, 0))]
    calls = []

    def scripted(self, pixels, **_):
        calls.append(round(pixels.mean() / 40))
        return script[calls[-1]]

    monkeypatch.setattr(Engine, "detect", scripted)
    writer = VideoWriter(tmp_path / "clip.mp4", 25)
    for number in range(6):
        writer.write(np.full((120, 640, 3), 40 * number, np.uint8), number / 25)
    writer.finish(True)
    arguments, out = ["clip.mp4", "--track", "--jsonl", "out.jsonl"], tmp_path / "out.jsonl"
    detect(*arguments)
    whole = out.read_text().splitlines(True)
    assert track_ids(out) == [[1], [2, 1], [2], [], [2], [3]]
    out.write_text("".join(whole[number] for number in kept))
    calls.clear()
    detect(*arguments, "--resume")
    assert sorted(out.read_text().splitlines(True)) == sorted(whole) and len(calls) == searched


def test_a_resumed_live_source_gets_new_ids(detect, server, cat, tmp_path):
    for further in ([], ["--resume"]):
        server.routes["/live"] = camera([cat] * 3)
        detect(f"{server.url}/live", "--track", "--jsonl", "out.jsonl", "--reconnect", 0, *further, status=1)
    found = track_ids(tmp_path / "out.jsonl")
    assert found[0] == [1] and found[-1] == [2]
