"""Checkpoints with seeded random weights, for timing and parity where the real ones are out of reach."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors


@torch.no_grad()
def save_grounding_dino(folder: Path, names: Iterable[str], **config: Any) -> Any:
    """Grounding DINO-T, or what `config` makes of it, with a tokenizer that has each word of `names`."""
    torch.manual_seed(0)
    model = transformers.GroundingDinoForObjectDetection(transformers.GroundingDinoConfig(**config)).eval()
    for name, each in model.named_parameters():  # as initialised, outputs would barely vary with the inputs
        if each.ndim == 2 and "embed" not in name:
            each.normal_(0, 0.5 * each.shape[1] ** -0.5)
        elif name.endswith("_param"):
            each.fill_(0.5)
        elif "bbox_embed" in name or "level_embed" in name:
            each.normal_(0, 0.05)
    model.model.decoder.layer_norm.weight.fill_(0.1)
    model.save_pretrained(folder)
    # The library knows BERT's special tokens by their numbers.
    special = {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 103: "[MASK]", 1012: ".", 1029: "?"}
    words = {word for name in names for word in re.findall(r"[a-z0-9]+|[^\sa-z0-9.?]", name.lower())}
    tokens = [special.get(index, f"[unused{index}]") for index in range(1030)] + sorted(words)
    transformers.BertTokenizer({token: index for index, token in enumerate(tokens)}).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"do_normalize": True}))
    return model


@torch.no_grad()
def save_owl_vit(folder: Path, names: Iterable[str], **config: Any) -> None:
    """OWL-ViT B/32, or what `config` makes of it, with a tokenizer that has each word of `names`."""
    torch.manual_seed(0)
    model = transformers.OwlViTForObjectDetection(transformers.OwlViTConfig(**config))
    for name, each in model.named_parameters():
        if each.ndim == 2 and "_head" in name:  # as initialised, every box and score would saturate
            each.normal_(0, 0.5 * each.shape[1] ** -0.5)
    model.save_pretrained(folder)
    words = ["!", "?", *sorted({word for name in [*names, "a photo of"] for word in name.split()}), "<", ">"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    ends = [(each, words.index(each)) for each in "<>"]
    tokenizer.post_processor = processors.TemplateProcessing("< $A >", special_tokens=ends)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="!").save_pretrained(folder)
