"""The training loop: a frozen backbone, and a checkpoint to resume from."""

import re
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm import tqdm

from export.models.backbone import Backbone
from export.models.rpn import WIDTH, RpnHead
from export.training.features import cpu_features, gpu_features
from export.training.losses import dense_loss, refined_loss, with_near_misses
from export.training.resuming import resume, save_checkpoint
from export.training.scenes import open_photo
from export.training.views import Views, jitter_colours

_LEARNING_RATE = 2e-3
_SAVE_EVERY = 200
_PROPOSALS = 128


class _Learner(nn.Module):
    """The head, with the layer that only training uses. Maps and labels in, loss out."""

    def __init__(self, head: RpnHead) -> None:
        super().__init__()
        self.head = head
        self.cell_classes = nn.Linear(WIDTH, len(head.classes))

    def forward(self, maps: list[Tensor], boxes: Tensor, class_ids: Tensor) -> Tensor:
        with torch.autocast(boxes.device.type, torch.bfloat16, enabled=maps[0].dtype != torch.float32):
            dense = self.head(maps)
            cells = torch.cat([each.permute(0, 2, 3, 1).flatten(1, 2) for each in dense.pyramid], 1)
            class_logits = self.cell_classes(cells).float()
            with torch.no_grad():
                proposals = with_near_misses(self.head.propose(dense)[0][:, :_PROPOSALS], boxes, class_ids)
            refined = self.head.refine(dense.pyramid, proposals)
        first = dense_loss(dense, class_logits, boxes, class_ids)
        return first + refined_loss(refined, proposals, boxes, class_ids)


class _Optimizers:
    """Muon for the hidden layers, and AdamW for the output layers, gains and biases."""

    def __init__(self, learner: nn.Module) -> None:
        self._hidden: list[Tensor] = []
        others: list[Tensor] = []
        for name, each in learner.named_parameters():
            is_output = re.search(r"cell_classes|dense|shape|locate\.2|name\.3", name)
            (self._hidden if each.ndim > 1 and not is_output else others).append(each)
        # Muon takes only matrices, so it gets views of the channels-last convolutions.
        self._views = [each.detach().movedim(1, -1).view(len(each), -1) for each in self._hidden]
        self.each: dict[str, torch.optim.Optimizer] = {
            "muon": torch.optim.Muon(self._views, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
            "adamw": torch.optim.AdamW(others, weight_decay=0.0, fused=True),
        }

    def step(self, rate: float) -> None:
        for view, each in zip(self._views, self._hidden, strict=True):
            assert each.grad is not None
            view.grad = each.grad.movedim(1, -1).flatten(1)
        for optimizer in self.each.values():
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()


def train(backbone: Backbone, head: RpnHead, views: Views, checkpoint: Path, device: torch.device) -> RpnHead:
    """Train `head` on every batch of `views`, resuming from `checkpoint` if it exists."""
    on_gpu = device.type == "cuda"
    photos = [open_photo(each.path).image for each in views.scenes.images[:32]]
    features = gpu_features(backbone) if on_gpu else cpu_features(backbone, photos)
    learner = _Learner(head).to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    optimizers = _Optimizers(learner)
    state = {"learner": learner, **optimizers.each}
    start = resume(checkpoint, state).get("step", 0)
    loader = torch.utils.data.DataLoader(
        views,
        batch_size=None,
        sampler=range(start, len(views)),
        num_workers=max(torch.get_num_threads() - 2, 0),
        pin_memory=on_gpu,
    )
    progress = tqdm(loader, "training", len(views), initial=start, mininterval=10)
    for step, batch in enumerate(progress, start + 1):
        pixels, boxes, class_ids = (each.to(device, non_blocking=True) for each in batch)
        done = step / len(views)
        with torch.no_grad():
            maps = list(features(jitter_colours(pixels)))
        loss = learner(maps, boxes, class_ids)
        learner.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(learner.parameters(), 5.0)
        optimizers.step(_LEARNING_RATE * min(done / 0.02, 1, 0.02 + (1 - done) / 0.6))
        if step % _SAVE_EVERY == 0:
            progress.set_postfix(loss=loss.item())
            save_checkpoint(checkpoint, state, {"step": step})
    return head.eval()
