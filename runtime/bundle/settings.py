"""What the runtime must know about each kind of part. An exporter fills these records in from its checkpoint."""

from msgspec import Struct


class Background(Struct, frozen=True):
    """The B common things and surfaces that prompts are weighed against, in the order of their embeddings."""

    groups: list[list[str]]  # each entry's names, which mean exactly the same
    kinds: list[list[str]]  # the wider words that cover each entry, such as "animal"
    things: list[bool]  # whether each entry is an object, not a surface, scene or limb


class TextTower(Struct, frozen=True):
    """How to encode a phrase."""

    graph: str
    model: str  # a digest of the weights, under which a vocabulary keeps its embeddings
    templates: tuple[str, ...]
    limit: int  # tokens, with the template
    padding: int | None = None  # the token that fills the input; None for a causal tower, which is packed
    latin_only: bool = False  # whether it makes no sense of other scripts


class _Settings(Struct, frozen=True, tag_field="kind", tag=lambda name: name.removesuffix("Settings").lower()):
    """The manifest names each record's type under `kind`."""


class TextSettings(_Settings, frozen=True):
    """A part with a text tower."""

    text: TextTower


class LexiconSettings(TextSettings, frozen=True):
    """A part that also holds the embeddings of the background words, in `background.npy`."""

    background: Background


class ClipSettings(LexiconSettings, frozen=True):
    logit_scale: float  # the logit of a cosine of 1


class OwlSettings(LexiconSettings, frozen=True):
    patch: int  # a patch's side in pixels
    side: int  # the number of patches along the square that the checkpoint was trained on
    classes: list[str]  # the classes that its training sets box thoroughly, whose scores run higher
    seen: list[str] = []  # the stems of the public photos that trained its adapters or fitted its scores


class CropSettings(TextSettings, frozen=True):
    scale: float  # a logit is the cosine times `scale`, plus `bias`
    bias: float


class SourceSettings(_Settings, frozen=True):
    """A network that proposes boxes and was trained on a closed set of classes."""

    classes: list[str]
    cues: tuple[str, ...]  # the names of the columns of its `objectness` output
    paper_outputs: tuple[str, ...] = ()  # the outputs that the cooperative paper's recipe reads
    seen: list[str] = []  # the stems of the images that ovdet trained it on or kept back for its scores


class RegionSettings(_Settings, frozen=True):
    """CLIP's backbone and region head. The `text` part has all that there is to know about them."""


class GroundingSettings(_Settings, frozen=True):
    limit: int  # tokens in a caption


class SamSettings(_Settings, frozen=True):
    stretch: float  # the most distortion that it takes before the picture is padded
    stability: float  # how sure its single mask must be before it turns to an alternative


Settings = ClipSettings | OwlSettings | CropSettings | SourceSettings | RegionSettings | GroundingSettings | SamSettings
