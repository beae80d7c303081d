"""Fixed sizes that the graphs and the runtime agree on. Changing one needs a new bundle format."""

REGIONS = 100  # boxes that a source returns and the region head takes
CHUNK = 128  # classes that one run of the `match` graph scores
PACK = 96  # tokens in one run of the `text` graph
LOGIT_SCALE = 100.0  # CLIP's logit for a cosine of 1
