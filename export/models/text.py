"""What the causal text towers of CLIP and OWL share: their graph, and their embeddings of the background words."""

import io
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor, nn
from tqdm import tqdm

from export.background import read_background
from export.spec import GraphSpec
from runtime.bundle.settings import TextTower
from runtime.vocabulary.packing import Pack, pack
from runtime.vocabulary.text import average_templates

HIDDEN = -1e4  # added to the attention logit of a token that must not be seen


def packed_text(
    module: nn.Module, tokenizer: Tokenizer, tower: TextTower
) -> tuple[GraphSpec, np.ndarray, dict[str, bytes]]:
    """The graph, the background's embeddings (B, D) and the files of a tower that reads what `pack` lays out."""

    def packs(phrases: Sequence[str]) -> list[Pack]:
        sentences = [template.format(phrase) for template in tower.templates for phrase in phrases]
        return list(pack([each.ids for each in tokenizer.encode_batch(sentences)]))

    words = [group[0] for group in read_background().groups]
    encoded: dict[int, np.ndarray] = {}
    for each in tqdm(packs(words), "background words", leave=False, disable=None):
        states = module(*map(torch.from_numpy, each.inputs)).numpy()
        encoded.update(zip(each.sentences, states[each.ends], strict=True))
    background = average_templates(np.stack([encoded[index] for index in sorted(encoded)]), len(tower.templates))
    np.save(stored := io.BytesIO(), background.astype(np.float16))

    def feed(_: Image.Image) -> dict[str, Tensor]:
        tokens, positions, hidden = map(torch.from_numpy, packs(words[::20])[0].inputs)
        return {"tokens": tokens, "positions": positions, "hidden": hidden}

    graph = GraphSpec(tower.graph, module, feed, (f"{tower.graph}_states",), cpu=("compact",))
    return graph, background, {"tokenizer.json": tokenizer.to_str().encode(), "background.npy": stored.getvalue()}
