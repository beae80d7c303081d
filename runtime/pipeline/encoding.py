"""Classes -> a Vocabulary that holds what a preset's models need."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np

from runtime.backends.contract import Lane
from runtime.bundle.settings import TextSettings
from runtime.errors import PromptError
from runtime.fitting.examples import learn_examples
from runtime.fitting.views import View
from runtime.media.images import read_image
from runtime.pipeline.frame import Frame
from runtime.pipeline.models import Models
from runtime.pipeline.presets import Preset
from runtime.pipeline.stages.clip import embed, run_backbone
from runtime.vocabulary.heads import Heads
from runtime.vocabulary.language import other_script
from runtime.vocabulary.prompts import Wanted
from runtime.vocabulary.vocabulary import Vocabulary
from runtime.vocabulary.wording import bare

BorrowLane = Callable[[], AbstractContextManager[Lane]]
_ADD_CLIP = "--preset balanced"


def encode_classes(
    models: Models, preset: Preset, lane: Lane, classes: Sequence[Wanted], merge: bool = True
) -> Vocabulary:
    """A vocabulary with its examples learned. `prepare` adds the text. `merge` gives like classes one row."""
    known = models.words.covered
    classes = [each._replace(phrases=tuple(dict.fromkeys(bare(n, known) for n in each.phrases))) for each in classes]
    first: dict[object, int] = {}
    for position, each in enumerate(classes):
        first.setdefault(position if each.examples or not merge else frozenset(each.phrases), position)
    distinct = [classes[position] for position in first.values()]
    names, phrases = tuple(str(each.name) for each in classes), tuple(each.phrases for each in distinct)
    vocabulary = Vocabulary(names, np.array(list(first.values())), phrases)
    shown = {row: each for row, each in enumerate(distinct) if each.examples}
    if shown and preset.head_graph:
        return replace(vocabulary, heads=_example_heads(models, preset.head_graph, lane, vocabulary, shown))
    for row, each in shown.items():  # without the open detector, CLIP embeds them
        if "rpn" not in preset.parts:
            raise _refusal(models, preset, each.name, "has examples")
        for view in _views(each):
            run_backbone(frame := Frame(view.picture, vocabulary, models, lane))
            embedding = embed(frame, view.boxes)[0]
            zeros = np.zeros((len(distinct), len(embedding)), np.float32)
            examples = vocabulary.example_embeddings.setdefault(models.text("text").tower.model, zeros)
            examples[row] += embedding / len(each.examples)
    return vocabulary


def _example_heads(models: Models, graph: str, lane: Lane, vocabulary: Vocabulary, shown: dict[int, Wanted]) -> Heads:
    """A class that also has words gives them half of the say."""
    readable = models.readable(vocabulary, "owl")
    weights = [
        learn_examples(models, lane, graph, _views(each), len(each.examples), readable[row])
        for row, each in shown.items()
    ]
    shares = np.array([0.5 if each.phrases else 1 for each in shown.values()], np.float32)
    model = np.full(len(shown), models.bundle.part("owl").weights)
    return Heads(np.array(list(shown)), model, np.stack(weights), shares, np.zeros_like(shares))


def prepare(models: Models, preset: Preset, borrow_lane: BorrowLane, vocabulary: Vocabulary) -> Vocabulary:
    """Add the text embeddings that the preset needs, or say which class it cannot serve and why.

    Returns the vocabulary that the stages search, which may have further rows.
    """
    if vocabulary.heads:
        _check_heads(models, preset, vocabulary, vocabulary.heads)
    served = np.zeros(len(vocabulary.ids), bool)
    for stage in preset.stages:
        served |= stage.serves(models, vocabulary)
    if not served.all():
        row = int(served.argmin())
        raise _refusal(
            models, preset, vocabulary.names[vocabulary.ids[row]], _obstacle(models, preset, vocabulary, row)
        )
    _add_text(models, preset, borrow_lane, vocabulary)
    for stage in preset.stages:
        vocabulary = stage.extended(models, vocabulary)
    _add_text(models, preset, borrow_lane, vocabulary)
    return vocabulary


def _check_heads(models: Models, preset: Preset, vocabulary: Vocabulary, heads: Heads) -> None:
    model = models.bundle.part("owl").weights if preset.head_graph else ""
    if (foreign := np.flatnonzero(heads.models != model)).size:
        name, other = vocabulary.names[vocabulary.ids[heads.rows[foreign[0]]]], heads.models[foreign[0]]
        if not model:
            raise PromptError(
                f"The preset {preset.name!r} cannot serve {name[:60]!r}, which has examples or was fitted. "
                f"{needs_open_detector(models)}"
            )
        raise PromptError(
            f"The class {name[:60]!r} was fitted for another model, the open detector {other}, and "
            f"{models.bundle.folder} has {model}. Fit it again with this bundle."
        )


def needs_open_detector(models: Models) -> str:
    """What to do about a preset that cannot run heads."""
    if "owl" in models.bundle.parts:
        return "Choose one that runs the open detector, such as balanced."
    return f"That needs the open detector. Add it with: {models.bundle.build_command(_ADD_CLIP)}"


def _add_text(models: Models, preset: Preset, borrow_lane: BorrowLane, vocabulary: Vocabulary) -> None:
    for part in dict.fromkeys(part for stage in preset.stages for part in stage.embeddings(models, vocabulary)):
        templates = preset.templates if part == "text" else ()
        encoder = models.text(part, templates)
        held = vocabulary.text_embeddings.get(encoder.tower.model, ())
        if len(held) < len(vocabulary.ids):
            with borrow_lane() as lane:
                added = encoder.classes(lane, models.readable(vocabulary, part, templates)[len(held) :])
            vocabulary.text_embeddings[encoder.tower.model] = np.concatenate([held, added]) if len(held) else added


def _obstacle(models: Models, preset: Preset, vocabulary: Vocabulary, row: int) -> str:
    """Why no stage serves a class."""
    towers = [models.text(part) for part in preset.parts if isinstance(models.bundle.part(part).settings, TextSettings)]
    for phrase in vocabulary.phrases[row]:
        if not any(each.reads(phrase) for each in towers):
            if other_script(phrase) and all(each.tower.latin_only for each in towers):
                return "is not in the Latin script"
            return f"has too many tokens: with its template, the limit is {max(each.tower.limit for each in towers)}"
    return "has examples that were embedded for another model"


def _refusal(models: Models, preset: Preset, name: str, obstacle: str) -> PromptError:
    fix = "Describe that class in another way, or choose another preset."
    if "rpn" not in models.bundle.parts:
        fix = f"Add CLIP, which reads more, with: {models.bundle.build_command(_ADD_CLIP)}"
    return PromptError(f"The preset {preset.name!r} of this bundle cannot serve {name[:60]!r}, which {obstacle}. {fix}")


def _views(wanted: Wanted) -> Iterator[View]:
    """Each of a class's examples, as a photo with one box."""
    for example in wanted.examples:
        picture = read_image(example.image)
        size = picture.size
        box = np.array((0, 0, *size) if example.box is None else example.box, np.float32)
        if box.shape != (4,) or not (np.diff(box.reshape(2, 2).clip(0, size), axis=0) >= 1).all():
            raise PromptError(
                f"The example of {wanted.name!r} has the box {box.tolist()}, which covers none of its "
                f"{size[0]}x{size[1]} image. Give x1, y1, x2, y2 in pixels."
            )
        yield View(picture, box.clip(0, np.array(size * 2, np.float32))[None], np.zeros(1, int), np.zeros(1, bool))


def built_in_vocabulary(models: Models, count: int | None = None) -> Vocabulary:
    """The first `count` objects among the background words, whose embeddings the bundle already holds."""
    background = models.words.background
    rows = np.flatnonzero(background.things)[:count]
    names = tuple(background.groups[row][0] for row in rows)
    embeddings = {
        models.text(part).tower.model: models.lexicon(part).embeddings[rows]
        for part in models.lexicon_parts
        if models.lexicon(part).background == background
    }
    return Vocabulary(names, np.arange(len(rows)), tuple((name,) for name in names), embeddings, built_in=True)
