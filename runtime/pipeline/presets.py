"""A preset is data: the stages to run, in order, and their settings."""

from dataclasses import dataclass, replace

from runtime.bundle import Bundle
from runtime.errors import InputError
from runtime.pipeline.frame import Stage
from runtime.pipeline.scoring import THRESHOLD
from runtime.pipeline.stages import papers
from runtime.pipeline.stages.consolidate import Consolidate, Prefer
from runtime.pipeline.stages.grounding import Grounding
from runtime.pipeline.stages.mirror import Mirror
from runtime.pipeline.stages.regions import Regions
from runtime.pipeline.stages.relabel import Relabel
from runtime.pipeline.stages.segment import Refine

_OPTIONAL_PARTS = {"open_detector"}  # a stage that needs one runs only if the bundle has it


@dataclass(frozen=True)
class Preset:
    name: str
    stages: tuple[Stage, ...]
    threshold: float = THRESHOLD
    detail: int = 1  # a large JPEG is decoded at no less than this many times the canvas
    templates: tuple[str, ...] = ()  # for CLIP's text; none means the bundle's own
    synonyms: bool = True

    @property
    def parts(self) -> list[str]:
        """The parts that a bundle must have."""
        parts = dict.fromkeys(part for stage in self.stages for part in stage.parts)
        return [part for part in parts if part not in _OPTIONAL_PARTS]


def _both_sources(labels: int = Regions.labels) -> tuple[Stage, ...]:
    return Regions("rpn", labels), Regions("detector", labels), Prefer("detector")


PRESETS = {
    preset.name: preset
    for preset in (
        Preset("fast", (Regions("rpn"), Consolidate())),
        Preset("balanced", (*_both_sources(), Consolidate())),
        Preset(
            "accurate",
            (*_both_sources(Relabel.labels), Grounding(), Consolidate(), Mirror("detector"), Relabel(), Refine()),
            detail=2,
        ),
        Preset(
            "duce",
            (papers.DuceRegions(), papers.CentreClusters(), papers.Suppress()),
            0.0,
            templates=papers.DUCE_TEMPLATES,
        ),
        Preset(
            "cooperative", (papers.KnownAndBackground(), Grounding(captions=None), papers.SegmentAll()), 0.0, detail=2
        ),
    )
}


def choose_preset(bundle: Bundle, preset: str | Preset | None) -> Preset:
    """The preset that was asked for, once the bundle is known to have its parts."""
    if preset is None:
        preset = "balanced" if "detector" in bundle.parts else "fast"
    if not isinstance(preset, Preset):
        if preset not in PRESETS:
            raise InputError(f"There is no preset {preset!r}. Choose from: {', '.join(PRESETS)}.")
        preset = PRESETS[preset]
    for part in preset.parts:
        bundle.part(part)
    stages = (stage for stage in preset.stages if bundle.parts.keys() >= set(stage.parts))
    return replace(preset, stages=tuple(stages))
