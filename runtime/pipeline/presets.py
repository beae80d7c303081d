"""A preset is data: the stages to run, in order. `export/presets.py` composes them, and a bundle holds its own."""

from collections.abc import Iterable

import msgspec
from msgspec import Struct

from runtime.bundle import Bundle
from runtime.errors import BundleError, InputError
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.frame import Frame
from runtime.pipeline.stages import AnyStage, Fitted, Owl

THRESHOLD = 0.3  # score weights are fitted so that this is a good default


class Preset(Struct, frozen=True):
    """The result is what the last stage writes. Stages in an order that cannot work are refused."""

    name: str
    stages: tuple[AnyStage, ...]
    decode_size: int  # a large JPEG is decoded with a long side of no less than this
    threshold: float = THRESHOLD
    templates: tuple[str, ...] = ()  # for CLIP's text; none means the part's own
    tiles: bool = False  # whether a long or crowded picture is also searched in tiles, unless the caller says otherwise

    def __post_init__(self) -> None:
        written: list[str] = []
        for stage in self.stages:
            if missing := [name for name in stage.reads if name not in written]:
                raise InputError(f"In the preset {self.name!r}, {stage} reads {missing[0]!r} before it is written.")
            if stage.writes in written:
                raise InputError(f"In the preset {self.name!r}, two stages write {stage.writes!r}.")
            written.append(stage.writes)
        read = {name for stage in self.stages for name in stage.reads}
        if unread := [name for name in written[:-1] if name not in read]:
            raise InputError(f"In the preset {self.name!r}, no stage reads {unread[0]!r}.")
        if not written:
            raise InputError(f"The preset {self.name!r} has no stages.")

    @property
    def parts(self) -> list[str]:
        return _each_once(stage.parts for stage in self.stages)

    @property
    def graphs(self) -> list[str]:
        return _each_once(stage.graphs for stage in self.stages)

    @property
    def score_weights(self) -> list[str]:
        return _each_once(stage.score_weights for stage in self.stages)

    @property
    def head_graph(self) -> str | None:
        """The open detector's graph on which the preset runs fitted heads, if it runs them."""
        graphs = [each.graph for each in self.stages if isinstance(each, Owl) and not each.mirrored]
        return graphs[0] if graphs and any(isinstance(each, Fitted) for each in self.stages) else None

    def search(self, frame: Frame) -> Candidates:
        written: dict[str, Candidates] = {}
        for stage in self.stages:
            written[stage.writes] = stage(frame, *(written[name] for name in stage.reads))
        return written[self.stages[-1].writes]


def _each_once(groups: Iterable[tuple[str, ...]]) -> list[str]:
    return list(dict.fromkeys(name for group in groups for name in group))


def choose_preset(bundle: Bundle, preset: str | Preset | None) -> Preset:
    """The bundle's preset of that name, or a caller's own once the bundle is known to have its parts."""
    if isinstance(preset, Preset):
        for part in preset.parts:
            bundle.part(part)
        return preset
    served, unbuilt = bundle.manifest.presets, bundle.manifest.unbuilt
    name = preset or ("balanced" if "balanced" in served else next(iter(served), "fast"))
    if name in unbuilt:
        raise bundle.lacks(f"{name!r} preset", f"--preset {name}")
    if name not in served:
        raise InputError(f"There is no preset {name!r}. Choose from: {', '.join([*served, *unbuilt])}.")
    try:
        return msgspec.convert(served[name], Preset)
    except msgspec.ValidationError as error:
        raise BundleError(
            f"The preset {name!r} is damaged ({error}). Rebuild with: {bundle.build_command()}"
        ) from error
