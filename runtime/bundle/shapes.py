"""Fixed values that the graphs and the runtime agree on. Changing one needs a new bundle format."""

REGIONS = 100  # boxes that a source returns and the region head takes
CHUNK = 128  # classes that one run of a match graph scores
PACK = 96  # tokens in one run of a causal text tower
PADDING_COLOUR = (124, 116, 104)  # the mean colour of photographs, which fills a canvas around a picture
MOST_STRETCH = 1.5  # the distortion of a picture's shape past which the rest of a graph's input is padded
