"""The training loop, with a checkpoint to resume from."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from export.adapting.losses import Losses
from export.adapting.student import Student, stacked
from export.adapting.views import Views
from export.training.resuming import resume, save_checkpoint

_GROUPS, _GROUP = 2, 4  # a step takes this many groups of views, each in a thread of its own
VIEWS_A_STEP = _GROUPS * _GROUP
_RATES = {"factors": 1.3e-4, "matrices": 2e-5, "vectors": 6e-5, "calibration": 5e-3}
_WARM_UP, _COOL_DOWN = 40, 0.8  # in steps, and as a share of all steps
_SAVE_EVERY = 50
_CHECKS = (0.5, 1.0)  # the shares of the run after which the held-out photos are scored


def train(
    student: Student,
    losses: Losses,
    views: Views,
    grids: Sequence[tuple[int, float]],
    steps: int,
    judge: Callable[[], float],
    checkpoint: Path,
) -> dict[str, Tensor]:
    """The adapters that `judge` liked best. `grids` pairs each number of patches with its share of the steps.

    To resume, make the `student` from the "adapters" in the checkpoint's progress.
    """
    groups: dict[str, list[Tensor]] = {"calibration": [losses.calibration]}
    for name, each in student.named_parameters():
        if each.requires_grad:
            kind = "factors" if name.endswith((".up", ".down")) else "matrices" if each.ndim > 1 else "vectors"
            groups.setdefault(kind, []).append(each)
    parameters = [each for own in groups.values() for each in own]
    optimizer = torch.optim.AdamW(
        [{"params": own, "lr": _RATES[kind]} for kind, own in groups.items()],
        0,
        (0.9, 0.99),
        weight_decay=0,
        fused=True,
    )
    state = {"losses": losses, "optimizer": optimizer}
    progress = resume(checkpoint, state) or {"step": 0, "merit": -1.0, "best": {}}
    threads = torch.get_num_threads()

    def gradients(count: int, first: int) -> tuple[Sequence[Tensor], Counter[str]]:
        torch.set_num_threads(max(threads // _GROUPS, 1))
        torch.set_flush_denormal(True)  # the odds of unlikely words are so small that they would slow a CPU down
        own = [views.view(first + number, count) for number in range(_GROUP)]
        outputs = student(*stacked([each.patches for each in own]))
        terms = [losses(*each) for each in zip(own, *outputs, strict=True)]
        total = torch.stack([each for named in terms for each in named.values()]).sum()
        figures = Counter({name: sum(each[name].item() for each in terms) for name in terms[0]})
        return torch.autograd.grad(total, parameters), figures

    recent: Counter[str] = Counter()
    counts = np.random.default_rng(0).choice([n for n, _ in grids], steps, p=[share for _, share in grids]).tolist()
    bar = tqdm(range(progress["step"] + 1, steps + 1), "training", steps, initial=progress["step"], mininterval=30)
    with ThreadPoolExecutor(_GROUPS) as pool:
        for step in bar:
            firsts = range(step * VIEWS_A_STEP, (step + 1) * VIEWS_A_STEP, _GROUP)
            results, figures = zip(*pool.map(partial(gradients, counts[step - 1]), firsts), strict=True)
            for parameter, *own in zip(parameters, *results, strict=True):
                parameter.grad = torch.stack(own).mean(0)
            nn.utils.clip_grad_norm_(parameters, 1.0, error_if_nonfinite=True)
            for group, kind in zip(optimizer.param_groups, groups, strict=True):
                group["lr"] = _RATES[kind] * min(step / _WARM_UP, 1, (steps + 1 - step) / (_COOL_DOWN * steps))
            optimizer.step()
            recent = sum(figures, recent)
            if step in {max(round(share * steps), 1) for share in _CHECKS} and (merit := judge()) >= progress["merit"]:
                progress |= {"merit": merit, "best": student.adapters()}
            if step % _SAVE_EVERY == 0:
                bar.set_postfix({name: each / (_SAVE_EVERY * VIEWS_A_STEP) for name, each in recent.items()})
                recent.clear()
                save_checkpoint(checkpoint, state, progress | {"step": step, "adapters": student.adapters()})
    torch.set_num_threads(threads)
    return progress["best"]
