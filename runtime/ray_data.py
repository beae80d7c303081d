"""Runs ovdet over a Ray Dataset, with one Engine in each actor."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from runtime.engine import Engine
from runtime.errors import ImageError
from runtime.media.streaming import overlapped
from runtime.optional import require
from runtime.vocabulary.prompts import Prompts
from runtime.vocabulary.vocabulary import Vocabulary


class Detector:
    """The actor: a batch of rows in, and the same rows out with `detections` and `error` for the image."""

    def __init__(
        self, prompts: Prompts | Vocabulary | None, column: str, engine: dict[str, Any], options: dict[str, Any]
    ) -> None:
        self._engine, self._column, self._options = Engine(**engine), column, options
        self._vocabulary = self._engine.vocabulary(prompts)

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        detections, errors = zip(*overlapped(self._detect, batch[self._column], self._engine.concurrency), strict=True)
        kept = {name: values for name, values in batch.items() if name != self._column or name == "path"}
        return kept | {"detections": np.array(detections, object), "error": np.array(errors, object)}

    def _detect(self, image: Any) -> tuple[str, str]:
        try:
            return self._engine.detect(image, self._vocabulary, **self._options).to_json(), ""
        except ImageError as error:
            return "", str(error)


def detect_dataset(
    dataset: Any,
    prompts: Prompts | Vocabulary | None = None,
    *,
    column: str = "bytes",
    actors: int = 1,
    cpus: int = 1,
    gpus: float = 0,
    batch_size: int = 16,
    engine: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """A lazy Dataset with each row's `detections` as JSON, or the `error` that its image gave.

    `column` holds encoded bytes, paths or arrays; it is dropped unless it is named "path". Each actor gets
    `cpus` and `gpus`. `engine` holds Engine's arguments, and `options` are `Engine.detect`'s.
    """
    data = require("ray.data", "ray")
    return dataset.map_batches(
        Detector,
        fn_constructor_args=(prompts, column, {"threads": cpus, **(engine or {})}, options),
        compute=data.ActorPoolStrategy(size=actors),
        batch_size=batch_size,
        num_cpus=cpus,
        num_gpus=gpus,
    )
