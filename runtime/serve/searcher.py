"""Turns a request's options and images into a call of the Engine."""

import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from runtime.cli.classes import parse_classes, parse_inside, parse_thresholds
from runtime.engine import Engine
from runtime.errors import InputError, PromptError
from runtime.media.images import Picture, read_image
from runtime.pipeline.windows import SMALLEST_TILE, tile_windows
from runtime.serve.schema import MAX_MASKS, MAX_TILES, Info, Options
from runtime.vocabulary.prompts import Description, Example
from runtime.vocabulary.vocabulary import Vocabulary


class Searcher:
    """Loads and probes every model that a request may need. Nothing of a request reaches the Engine as a path.

    `local` says that the clients are on this machine, and may be told where the bundle and vocabularies are.
    """

    def __init__(self, engine: Engine, vocabularies: Mapping[str, Path], local: bool) -> None:
        self.engine = engine
        self._vocabularies = {name: engine.vocabulary(Vocabulary.load(file)) for name, file in vocabularies.items()}
        self.info = Info(
            preset=engine.preset.name,
            backend=engine.backend,
            threshold=engine.preset.threshold,
            masks="sam" in engine.bundle.parts,
            examples=bool(engine.preset.head_graph) or "rpn" in engine.preset.parts,
            vocabularies={name: str(file.absolute()) if local else file.name for name, file in vocabularies.items()},
            bundle=str(engine.bundle.folder.absolute()) if local else None,
        )
        self._warm_up()

    def __call__(self, options: Options, images: Mapping[str, bytes]) -> str:
        """The answer, as JSON. `images` holds the request's files by their field names."""
        if options.masks and not self.info.masks:
            raise InputError("This server's bundle was built without masks.")
        if options.masks and options.max_detections > MAX_MASKS:
            raise InputError(f"With masks, max_detections is at most {MAX_MASKS}.")
        image = _limited_tiles(images["image"], options.tile)
        vocabulary = self._vocabulary(options, images)
        return self.engine.detect(
            image,
            vocabulary,
            parse_thresholds(options.threshold, vocabulary),
            options.max_detections,
            masks=options.masks,
            tile=options.tile,
            exclusive=options.exclusive,
            inside=parse_inside(options.inside),
        ).to_json()

    def _vocabulary(self, options: Options, images: Mapping[str, bytes]) -> Vocabulary:
        if any("\N{REPLACEMENT CHARACTER}" in each for each in options.prompt + options.example):
            raise PromptError("A prompt is not UTF-8. Percent-encode the query as UTF-8.")
        classes, fields = parse_classes(options.prompt, None, options.example)
        if unused := images.keys() - {"image", *map(str, fields)}:
            raise InputError(f"Nothing uses the file in the field {min(unused)!r}. Name it in `example`, or drop it.")
        if options.vocabulary is not None:
            if classes:
                raise InputError("Give prompts or a vocabulary, not both.")
            if options.vocabulary not in self._vocabularies:
                offered = ", ".join(self._vocabularies) or "none"
                raise PromptError(f"There is no vocabulary {options.vocabulary!r}. This server has: {offered}.")
            return self._vocabularies[options.vocabulary]
        if not options.example:
            return self.engine.vocabulary(options.prompt or None)
        return self.engine.vocabulary(
            {name: [_uploaded(each, images) for each in own] for name, own in classes.items()}
        )

    def _warm_up(self) -> None:
        noise = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
        # No cache holds these phrases, so the text encoders have to run. Each digit takes a token, and only CLIP
        # reads the longer phrase.
        phrases = [f"box {time.time_ns() % 10**6}"] + [f"box {time.time_ns()}"] * ("rpn" in self.engine.preset.parts)
        classes: dict[str, list[Description]] = {each: [each] for each in ("person", *phrases)}
        if self.info.examples:
            classes["example"] = [Example(noise)]
        frames = [noise] * self.engine.concurrency + [noise.swapaxes(0, 1)]
        for found in self.engine.stream(frames, classes, threshold=0, max_detections=1, masks=self.info.masks):
            found.to_json()


def _uploaded(description: Description, images: Mapping[str, bytes]) -> Description:
    """Where the command line's example names a file, a request's names one of its own fields."""
    if not isinstance(description, Example):
        return description
    if (field := str(description.image)) not in images:
        raise InputError(f"An example names the field {field!r}, but the request has no file in it.")
    return description._replace(image=images[field])


def _limited_tiles(image: bytes, tile: int | None) -> bytes | Picture:
    if tile is None or tile < SMALLEST_TILE:
        return image
    picture = read_image(image)
    if len(tile_windows(picture.size, tile)) > 1 + MAX_TILES:  # the first window is the whole picture
        raise InputError(f"tile={tile} cuts this image into more than {MAX_TILES} tiles. Use larger tiles.")
    return picture
