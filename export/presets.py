"""The presets that a build writes into a bundle's manifest."""

from msgspec.structs import replace

from export.options import DETR, BuildOptions
from runtime.pipeline.presets import Preset
from runtime.pipeline.stages import (
    AnyStage,
    CentreClusters,
    ClipOpinion,
    Consolidate,
    Detector,
    DuceRegions,
    Fitted,
    Grounding,
    Join,
    KnownAndBackground,
    Owl,
    Refine,
    Regions,
    Relabel,
    Resolve,
    Suppress,
)
from runtime.pipeline.stages.join import Source
from runtime.pipeline.stages.resolve import Judges

_DUCE_TEMPLATES = ("this is a photo of a {}",)
_OWL = Source("owl", floor=-6, box_weight=1.2, alone=True)
_DETECTOR = Source("detector", floor=-4, box_weight=1, classes="trained", alone=True)
_CLIP = Source("clip", floor=-10, classes="untrained", sharp_from=1 / 3, neutral=-3)
_JOINED_IOU = 0.65


def make_presets(options: BuildOptions, parts: set[str]) -> dict[str, Preset]:
    """Every preset. `parts` are the ones that the bundle has, of which a preset may use more than it needs."""
    size, large = round(1.2 * options.size), 2 * options.size
    rpn = (Regions(), Consolidate(reads=("rpn",)))
    # What the open detector cannot serve goes to CLIP and the RPN head, if the bundle has them.
    fallback = [Regions(besides=("owl",))] * ("rpn" in parts)
    fast: tuple[AnyStage, ...] = (
        Owl(graph="owl_small"),
        Join(name="fast", reads=("owl",), sources=(Source("owl", floor=-16, box_weight=1),), judge="owl"),
        *fallback,
        Consolidate(reads=("joined", *(each.writes for each in fallback))),
        Resolve(reads=("objects", "owl")),
        Fitted(reads=("resolved",)),
    )
    # A second look adds more at another scale. A user's detector may know only one scale, so it keeps its canvas.
    canvas = "detector_large" if options.detector == DETR else "detector"
    mirrored: dict[AnyStage, Source] = {
        Owl(graph="owl_medium", mirrored=True, writes="owl mirrored"): replace(_OWL, alone=False),
        Detector(graph=canvas, mirrored=True, writes="detector mirrored"): replace(_DETECTOR, alone=False),
    }
    balanced = *_joined("balanced", "owl_medium", {}, []), _resolve("objects"), Fitted(reads=("resolved",))
    grounding = [Grounding(reads=("joined",))] * ("grounding" in parts)
    accurate: tuple[AnyStage, ...] = (
        *_joined("accurate", "owl_large", mirrored, grounding),
        Relabel(reads=("objects",), crops=10, labels=16),
        _resolve("relabelled"),
        Fitted(reads=("resolved",)),
        Refine(reads=("fitted",)),
    )
    duce = DuceRegions(templates=_DUCE_TEMPLATES), CentreClusters(reads=("regions",)), Suppress(reads=("clusters",))
    open_detector = Grounding(captions=None) if grounding else Owl(graph="owl_large", count=300, floor=30)
    every_box = Refine(reads=("labelled", open_detector.writes), count=10**6, floor=0, srm="min-max", mask_weight=1)
    presets = (
        Preset("fast", rpn, options.size) if options.own_clip else Preset("fast", fast, size, tiles=True),
        Preset("balanced", balanced, size, tiles=True),
        Preset("accurate", accurate, large, tiles=True),
        Preset("rpn", rpn, options.size),
        Preset("duce", duce, options.size, threshold=0, templates=_DUCE_TEMPLATES),
        Preset("cooperative", (KnownAndBackground(), open_detector, every_box), large, threshold=0),
    )
    return {preset.name: preset for preset in presets}


def _resolve(objects: str) -> Resolve:
    """These settings suit the colours that captions name in the training photos. Only CLIP has an eye for states."""
    return Resolve(reads=(objects, "owl", "clip"), colours=Judges((1, 0.3), 0.45, 0.25), states=Judges((0, 1), 0.1))


def _joined(name: str, graph: str, more: dict[AnyStage, Source], unjoined: list[Grounding]) -> tuple[AnyStage, ...]:
    """The open detector, joined with the closed-set detector, with CLIP and with `more` sources."""
    sources: dict[AnyStage, Source] = {
        Owl(graph=graph): _OWL,
        Detector(): _DETECTOR,
        ClipOpinion(reads=("owl",)): _CLIP,
        **more,
    }
    join = Join(name=name, reads=tuple(each.writes for each in sources), sources=(*sources.values(),), judge="detector")
    others: tuple[AnyStage, ...] = Regions(besides=("owl", "detector")), *unjoined
    return *sources, join, *others, Consolidate(reads=("joined", *(each.writes for each in others)), iou=_JOINED_IOU)
