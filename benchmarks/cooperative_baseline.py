"""The cooperative paper's recipe on the default checkpoints, through transformers' own models and processors."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import transformers
from PIL import Image
from sklearn.preprocessing import minmax_scale
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_convert, masks_to_boxes

from export.checkpoints import fetch
from export.options import BuildOptions
from runtime import Detections

_BATCH = 16


class CooperativeBaseline:
    """`classes` maps each name to its synonyms. They are encoded once, as an Engine's are."""

    @torch.inference_mode()
    def __init__(self, classes: Mapping[str, Sequence[str]]) -> None:
        detector, labeller, sam = map(fetch, (BuildOptions.detector, BuildOptions.labeller, BuildOptions.sam))
        self.detector = transformers.AutoModelForObjectDetection.from_pretrained(detector)
        self.labeller = transformers.AutoModel.from_pretrained(labeller)
        self.sam = transformers.Sam2Model.from_pretrained(sam)
        self.for_detector = transformers.AutoImageProcessor.from_pretrained(detector)
        self.for_labeller = transformers.AutoImageProcessor.from_pretrained(labeller)
        self.for_sam = transformers.Sam2Processor.from_pretrained(sam)
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(labeller / "tokenizer.json"))
        tokenizer.pad_token = "</s>"

        def encode(phrases: Sequence[str]) -> Tensor:
            sentences = [f"a photo of a {phrase.lower()}." for phrase in phrases]
            tokens = tokenizer(sentences, padding="max_length", max_length=64, return_tensors="pt").input_ids
            return functional.normalize(self.labeller.get_text_features(tokens).pooler_output).mean(0)

        self.names, self.crops = list(classes), 0
        self.words = functional.normalize(torch.stack([encode(phrases) for phrases in classes.values()]))
        numbers = {phrase: number for number, phrases in enumerate(classes.values()) for phrase in phrases}
        labels = self.detector.config.id2label
        self.known = torch.tensor([numbers.get(labels.get(index), -1) for index in range(len(labels) + 1)])

    @torch.inference_mode()
    def __call__(self, photo: Image.Image) -> Detections:
        output = self.detector(**self.for_detector(photo, return_tensors="pt"))
        boxes = box_convert(output.pred_boxes[0], "cxcywh", "xyxy").clamp(0, 1) * torch.tensor(photo.size * 2)
        scores, outcomes = output.logits[0].softmax(1).max(1)
        classes = self.known[outcomes]
        for batch in torch.nonzero(classes < 0)[:, 0].split(_BATCH):
            scores[batch], classes[batch] = self._label(photo, boxes[batch]).max(1)
        boxes, quality = self._segment(photo, boxes)
        final = minmax_scale(np.stack([scores.numpy(), quality.numpy()], 1)).prod(1)
        ids = classes.numpy()
        found = Detections(boxes.numpy(), final, ids, [self.names[each] for each in ids], photo.size, None)
        return found[np.argsort(-final)]

    def _label(self, photo: Image.Image, boxes: Tensor) -> Tensor:
        self.crops += len(boxes)
        crops = [photo.crop((int(x1), int(y1), int(x2) + 1, int(y2) + 1)) for x1, y1, x2, y2 in boxes]
        pixels = self.for_labeller(crops, input_data_format="channels_first", return_tensors="pt")
        seen = functional.normalize(self.labeller.get_image_features(**pixels).pooler_output)
        return (self.labeller.logit_scale.exp() * seen @ self.words.T + self.labeller.logit_bias).sigmoid()

    def _segment(self, photo: Image.Image, boxes: Tensor) -> tuple[Tensor, Tensor]:
        inputs = self.for_sam(photo, input_boxes=[boxes.tolist()], return_tensors="pt")
        features = self.sam.get_image_embeddings(inputs.pixel_values)
        spans, quality = [], []
        for prompts in inputs.input_boxes.split(_BATCH, 1):
            output = self.sam(image_embeddings=features, input_boxes=prompts, multimask_output=False)
            masks = self.for_sam.post_process_masks(output.pred_masks, inputs.original_sizes)[0]
            spans += [masks_to_boxes(mask)[0] if mask.any() else torch.zeros(4) for mask in masks]
            quality.append(output.iou_scores.flatten())
        return torch.stack(spans), torch.cat(quality)
