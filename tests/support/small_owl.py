"""An OWLv2 with a few seeded random weights."""

import torch
import transformers

from export.checkpoints import fetch
from export.options import OWL


@torch.no_grad()
def small_owlv2(folder):
    torch.manual_seed(0)
    tower = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = tower | {"image_size": 160, "patch_size": 16}
    model = transformers.Owlv2ForObjectDetection(
        transformers.Owlv2Config(text_config=tower, vision_config=vision, projection_dim=32)
    )
    for each in model.parameters():
        if each.ndim > 1:
            each.normal_(0, 0.7 * each[0].numel() ** -0.5)
        else:
            each += 0.1 * torch.randn_like(each)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(fetch(OWL)).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_bytes((fetch(OWL) / "preprocessor_config.json").read_bytes())
    return model.eval()
