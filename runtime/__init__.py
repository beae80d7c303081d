"""ovdet: finds objects described in words."""

from runtime.detections import Detection, Detections
from runtime.engine import Engine
from runtime.errors import BackendError, BundleError, ImageError, InputError, OvdetError, PromptError
from runtime.prompts import Example, read_prompts
from runtime.vocabulary import Vocabulary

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
    "Vocabulary",
    "read_prompts",
]
