"""The steps that presets are made of. A manifest can name those that are listed here."""

from runtime.pipeline.stages.clip import ClipOpinion
from runtime.pipeline.stages.consolidate import Consolidate
from runtime.pipeline.stages.detector import Detector
from runtime.pipeline.stages.fitted import Fitted
from runtime.pipeline.stages.format1 import Mirror, Prefer, SegmentAll
from runtime.pipeline.stages.grounding import Grounding
from runtime.pipeline.stages.join import Join
from runtime.pipeline.stages.owl import Owl
from runtime.pipeline.stages.papers import CentreClusters, DuceRegions, KnownAndBackground, Suppress
from runtime.pipeline.stages.regions import Regions
from runtime.pipeline.stages.relabel import Relabel
from runtime.pipeline.stages.resolve import Resolve
from runtime.pipeline.stages.segment import Refine

AnyStage = (
    (Owl | Detector | ClipOpinion | Regions | Grounding | Join | Consolidate | Relabel | Resolve | Fitted | Refine)
    | (DuceRegions | CentreClusters | Suppress | KnownAndBackground)
    | (Prefer | Mirror | SegmentAll)
)
