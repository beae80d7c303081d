"""What a request may hold and what the answers look like. The OpenAPI description is made from these."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

MAX_BYTES = 25_000_000
MAX_HEAD_BYTES = 2**18  # the address and the headers
MAX_PROMPTS = 256
MAX_CHARACTERS = 300
MAX_EXAMPLES = 16
MAX_INSIDE = 4  # each parent may add 16 closer views
MAX_TILES = 64
MAX_DETECTIONS = 1000
MAX_MASKS = 100
UPLOAD_SECONDS = 30

_Texts = list[Annotated[str, Field(max_length=MAX_CHARACTERS)]]


class Options(BaseModel):
    """The query of `POST /detect`."""

    model_config = ConfigDict(extra="forbid")  # a mistyped option must not give a quietly different answer

    prompt: _Texts = Field(
        [], max_length=MAX_PROMPTS, description="A class to find. With no classes, everything is labelled."
    )
    example: _Texts = Field(
        [],
        max_length=MAX_EXAMPLES,
        description="A class by example: `NAME=FIELD` or `NAME=FIELD@X1,Y1,X2,Y2`. FIELD is the multipart field that "
        "holds the example's image, or `image` for the one that is searched.",
    )
    vocabulary: str | None = Field(
        None, description="The name of one of the server's vocabularies, in place of prompts."
    )
    threshold: _Texts = Field(
        [], max_length=MAX_PROMPTS + 1, description="The lowest score: `NUMBER`, or `NAME=NUMBER` for one class."
    )
    max_detections: int = Field(100, ge=1, le=MAX_DETECTIONS, description=f"At most {MAX_MASKS} with masks.")
    masks: bool = Field(False, description="Add a mask to each detection.")
    tile: int | None = Field(
        None,
        description=f"Also search tiles of this many pixels, {MAX_TILES} at most. Without it, a long or crowded "
        "image is tiled as it needs, and 0 turns that off.",
    )
    exclusive: bool = Field(False, description="Give each object only its best label.")
    inside: _Texts = Field(
        [], max_length=MAX_INSIDE, description="`PART=PARENT` keeps a class's objects only within one of the parent's."
    )


class Mask(BaseModel):
    """COCO's compressed run-length form."""

    size: tuple[int, int] = Field(description="Height and width.")
    counts: str


class Detection(BaseModel):
    box: tuple[float, float, float, float] = Field(description="x1, y1, x2, y2, in the image as it is displayed.")
    score: float = Field(ge=0, le=1)
    class_id: int = Field(description="The class's position in the prompts or the vocabulary.")
    label: str
    parent: int | None = Field(None, description="With `inside`: the index of the detection that this one lies in.")
    mask: Mask | None = Field(None, description="Only with `masks`.")


class Detections(BaseModel):
    width: int
    height: int
    detections: list[Detection] = Field(description="Best first.")


class Problem(BaseModel):
    detail: str = Field(description="The cause, in words.")


class Health(BaseModel):
    status: Literal["ok"]


class Info(BaseModel):
    preset: str
    backend: str
    threshold: float = Field(description="The preset's default.")
    masks: bool = Field(description="Whether the bundle can make masks.")
    examples: bool = Field(description="Whether the preset takes examples.")
    vocabularies: dict[str, str] = Field(description="Each vocabulary's name, and its file.")
    bundle: str | None = Field(description="The bundle's folder, if the server listens on loopback only.")
