"""What the student should do better on one view. Each target goes to one patch, as in the checkpoint's own training."""

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import box_area, box_iou, generalized_box_iou

from export.adapting.views import UNLABELLED, View

_TEMPERATURE = 1.5
_LEFT_OUT = -30.0  # the logit of a word that does not count
_USUAL_QUALITY = 0.7  # a box of this quality keeps the teacher's score
_USUAL_LABELS = 7  # in a view


class Losses(nn.Module):
    """The labels decide the classes that are complete in a view, and the teacher decides all other words.

    `words` (W, D) starts with the classes.
    """

    words: Tensor

    def __init__(self, words: Tensor, classes: int) -> None:
        super().__init__()
        self.register_buffer("words", words, persistent=False)
        self.classes = classes
        # The labels want higher scores than the teacher gives. This scale and shift take up the difference.
        self.calibration = nn.Parameter(torch.tensor([1.2, 1.0]))

    def forward(self, view: View, boxes: Tensor, embeddings: Tensor, biases: Tensor) -> dict[str, Tensor]:
        used, size = view.patches.used, boxes.new_tensor(view.size * 2)
        boxes = boxes[:used] * boxes.new_tensor(view.patches.extent) / size
        logits = self._logits(embeddings[:used], biases[:used])
        crowds, targets = view.targets.take(view.targets.crowd), view.targets.take(~view.targets.crowd)
        wanted, taught, scores, class_ids, _ = (torch.from_numpy(each).to(boxes.device) for each in targets)
        wanted, labelled, known = wanted / size, class_ids != UNLABELLED, scores > 0
        left_out = logits.new_zeros(len(self.words)).index_fill(0, class_ids.new_tensor(view.complete), _LEFT_OUT)
        teacher, student = self._logits(taught[:, :-1], taught[:, -1:]) + left_out, logits + left_out
        best, best_words = teacher.max(1)
        sureness = best.sigmoid() * known

        with torch.no_grad():
            fit = 3 * generalized_box_iou(boxes, wanted) - 2 * torch.cdist(boxes, wanted, p=1)
            liking = functional.logsigmoid(logits[:, torch.where(labelled, class_ids, best_words)])
            gain = (fit + 0.25 * liking) * torch.where(labelled, 1, sureness)
            patch, target = map(class_ids.new_tensor, linear_sum_assignment(gain.cpu().numpy(), maximize=True))
            quality = box_iou(boxes[patch].clamp(0, 1), wanted[target]).diagonal() ** 1.5
        labelled, known, sureness = labelled[target], known[target], sureness[target]
        misfit = 2 * (1 - generalized_box_iou(boxes[patch], wanted[target]).diagonal())
        misfit = misfit + 5 * (boxes[patch] - wanted[target]).abs().sum(1)
        per_label = (_USUAL_LABELS * labelled.sum().clamp(min=1)) ** -0.5

        # A quality focal loss on the complete classes, and on the labelled objects of any other class.
        right, counted = torch.zeros(2, used, self.classes, device=boxes.device)
        counted[:, view.complete] = 1
        for box, class_id in zip(boxes.new_tensor(crowds.boxes) / size, crowds.class_ids, strict=True):
            within = boxes.detach().clamp(box[:2].repeat(2), box[2:].repeat(2))
            counted[box_area(within) > 0.5 * box_area(boxes), class_id] = 0
        hits = patch[labelled], class_ids[target][labelled]
        right[hits], counted[hits] = quality[labelled], 1
        odds = logits[:, : self.classes] * self.calibration[0] + self.calibration[1]
        focal = functional.binary_cross_entropy_with_logits(odds, right, counted, reduction="none")

        # Whether there is an object: the teacher's best word keeps its score, and other patches' lose theirs.
        own_words = student.argmax(1).index_put((patch,), best_words[target])
        presence = student.gather(1, own_words[:, None])[:, 0]
        expected, weights = torch.zeros_like(presence), torch.ones_like(presence)
        expected[patch] = (best[target] + (quality / _USUAL_QUALITY + 1e-3).log()).sigmoid()
        weights[patch] = known.float()
        present = functional.binary_cross_entropy_with_logits(presence, expected, weights, reduction="sum")

        # What the object is: the teacher's ranking of all words.
        mine, theirs = ((each / _TEMPERATURE).log_softmax(1) for each in (student[patch], teacher[target]))
        divergence = functional.kl_div(mine, theirs, reduction="none", log_target=True).sum(1) * _TEMPERATURE**2
        say, pull = (sureness * quality).sqrt(), sureness * ~labelled
        return {
            "classes": (focal * (odds.sigmoid() - right) ** 2).sum() * per_label,
            "boxes": misfit[labelled].sum() * per_label,
            "presence": 0.7 * present / (2 + sureness.sum()),
            "words": 4 * (divergence * say).sum() / (1 + say.sum()),
            "taught boxes": (misfit * pull).sum() / (2 + pull.sum()),
        }

    def _logits(self, embeddings: Tensor, biases: Tensor) -> Tensor:
        with torch.autocast(biases.device.type, torch.bfloat16):
            products = embeddings @ self.words.T
        return products.float() + biases
