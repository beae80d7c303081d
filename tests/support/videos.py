"""Small videos and a camera, made without ovdet's own writer."""

import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image

UNEVEN = [0, 0.04, 0.08, 0.12, 0.5, 0.54, 1.5, 1.54, 2.2, 2.24]


def write_video(path, picture, times, codec="libx264", audio_seconds=0, rotation=0, **options):
    """`picture` slides a little from frame to frame."""
    with av.open(str(path), "w", options=options) as file:
        tick = Fraction(1, 25 if path.suffix in (".avi", ".mpg", ".h264") else 1000)
        video = file.add_stream(codec, 25, {"g": "8"}, time_base=tick)
        video.codec_context.height, video.codec_context.width = picture.shape[:2]
        if rotation:
            video.set_display_rotation(rotation)
        if audio_seconds:
            audio = file.add_stream("aac", 48_000, layout="mono")
            sound = av.AudioFrame.from_ndarray(np.zeros((1, 48_000 * audio_seconds), np.float32), "fltp", "mono")
            sound.sample_rate, sound.pts = 48_000, 0
            file.mux(audio.encode(sound) + audio.encode())
        for index, seconds in enumerate(times):
            frame = av.VideoFrame.from_ndarray(np.roll(picture, index, 1), "rgb24")
            frame.pts, frame.time_base = round(seconds / tick), tick
            file.mux(video.encode(frame))
        file.mux(video.encode())
    return path


def camera(pictures, then=lambda request: None):
    """A route for the `server` fixture: MJPEG of `pictures` for one connection, and 503 for later ones."""
    unserved = [pictures]

    def answer(request):
        if not unserved:
            return request.send_error(503)
        request.send_response(200)
        request.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        request.end_headers()
        for picture in unserved.pop():
            Image.fromarray(picture).save(jpeg := io.BytesIO(), "JPEG")
            head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % jpeg.tell()
            request.wfile.write(head + jpeg.getvalue() + b"\r\n")
        then(request)

    return answer
