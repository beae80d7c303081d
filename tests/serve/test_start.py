import msgspec

from export.options import BuildOptions
from export.presets import make_presets
from runtime import Engine
from runtime.serve.searcher import Searcher
from tests.support.bundles import linked_copy


def test_a_bundle_with_the_open_detector_alone_is_served(bundle, tmp_path):
    def fast_only(manifest):
        fast = msgspec.to_builtins(make_presets(BuildOptions(), {"owl"})["fast"])
        manifest.update(parts={"owl": manifest["parts"]["owl"]}, presets={"fast": fast})

    with Engine(linked_copy(bundle, tmp_path, fast_only)) as engine:
        info = Searcher(engine, {}, local=True).info
    assert (info.preset, info.masks, info.examples) == ("fast", False, True)
