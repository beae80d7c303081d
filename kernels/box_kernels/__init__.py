"""Box and score kernels on plain arrays. Boxes are (N, 4), x1 y1 x2 y2."""

from box_kernels.cleaning import deficits, despeckle, gatherers
from box_kernels.clustering import dbscan
from box_kernels.consolidation import bcc, bcc_centres, leaders, nms, pairwise_iou, partners
from box_kernels.scores import logit, shortlist, sigmoid, srm, srm_minmax

__all__ = [
    "bcc",
    "bcc_centres",
    "dbscan",
    "deficits",
    "despeckle",
    "gatherers",
    "leaders",
    "logit",
    "nms",
    "pairwise_iou",
    "partners",
    "shortlist",
    "sigmoid",
    "srm",
    "srm_minmax",
]
