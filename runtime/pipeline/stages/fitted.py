"""Brings in the classes that were fitted to photos or given by example."""

from runtime.pipeline.candidates import Candidates
from runtime.pipeline.frame import Frame
from runtime.pipeline.heads import blended
from runtime.pipeline.stage import Stage


class Fitted(Stage, frozen=True, kw_only=True):
    """Blends the objects that the classes' words found with those that their heads found in the `Owl` stage.

    It comes after every model's say on the words, so that none of them can overrule a head.
    """

    writes: str = "fitted"

    @property
    def parts(self) -> tuple[str, ...]:
        return ("owl",)

    def __call__(self, frame: Frame, *inputs: Candidates) -> Candidates:
        (found,), heads = inputs, frame.vocabulary.heads
        return found if heads is None else blended(found, frame.by_heads, *heads.by_row(len(frame.vocabulary.ids)))
