"""ovdet: finds objects described in words."""

from runtime.engine import Engine
from runtime.errors import BackendError, BundleError, ImageError, InputError, OvdetError, PromptError
from runtime.media.video import Video, VideoFrame
from runtime.results.detections import Detection, Detections
from runtime.vocabulary.class_files import read_prompts
from runtime.vocabulary.prompts import Example
from runtime.vocabulary.vocabulary import Vocabulary

__all__ = [
    "BackendError",
    "BundleError",
    "Detection",
    "Detections",
    "Engine",
    "Example",
    "ImageError",
    "InputError",
    "OvdetError",
    "PromptError",
    "Video",
    "VideoFrame",
    "Vocabulary",
    "read_prompts",
]
