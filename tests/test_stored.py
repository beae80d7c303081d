"""What users stored with a release must give the same answers in every later one. Add samples; never replace them.

Each bundle was written by the code of its own format, which also computed the answers that lie in it.
"""

import subprocess
import sys

import numpy as np
import PIL
import pytest

from runtime import Engine, Vocabulary
from runtime.bundle import Bundle
from runtime.bundle.manifest import BUNDLE_FORMAT
from runtime.vocabulary.vocabulary import VOCABULARY_FORMAT
from tests.support.checks import CAT, assert_finds, assert_rows_match
from tests.support.samples import PAPERS, STORED, answers, listed, stored_answers, unpack

# The answers are those with Pillow 12. From 13 on, its resizing moves some pixels by one level. `.ci/oldest` is strict.
SCORE_DRIFT = 2e-4 if int(PIL.__version__.split(".")[0]) < 13 else 3e-3


@pytest.fixture(scope="module", params=range(1, BUNDLE_FORMAT + 1), ids="format {}".format)
def sample(request, tmp_path_factory):
    return unpack(request.param, tmp_path_factory.mktemp("sample"))


def assert_answers(found, expected):
    assert len(found["labels"]) == len(expected["labels"])
    rows = [each[name] for each in (found, expected) for name in ("boxes", "scores", "labels")]
    assert_rows_match(*rows, pixels=0.1, score=SCORE_DRIFT)
    np.testing.assert_allclose(sorted(found["areas"]), sorted(expected["areas"]), rtol=0.01)


@pytest.mark.parametrize("backend", ["cpu", "auto"])
@pytest.mark.parametrize("preset", ["fast", "balanced", "accurate", "rpn", *PAPERS])
def test_a_stored_bundle_gives_its_stored_answers(sample, preset, backend, tmp_path, monkeypatch):
    monkeypatch.setenv("OVDET_CACHE", str(tmp_path))  # so that the text is encoded anew
    stored, manifest = stored_answers(sample), (sample / "manifest.json").read_bytes()
    with Engine(sample, preset, backend) as engine:
        found = answers(engine)
    for call, expected in stored["fast" if preset == "rpn" and preset not in stored else preset].items():
        assert_answers(found[call], expected)
    assert (sample / "manifest.json").read_bytes() == manifest


def test_a_stored_vocabulary_gives_what_its_prompts_gave(sample, astronaut):
    with Engine(sample, "balanced") as engine:
        found = engine.detect(astronaut[:, 60:420], Vocabulary.load(sample / "vocabulary.npz"), 0, 12)
    assert_answers(listed(found), stored_answers(sample)["balanced"]["example"])


def test_the_stored_bundles_need_no_torch(sample):
    script = f"""
import sys
from runtime import Engine
from tests.support import bundles, checks, samples
assert samples.answers(Engine({str(sample)!r}, "accurate"))
assert not {{"torch", "export"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=STORED.parents[1], check=True)


def test_the_tiny_bundle_has_the_real_ones_graphs_and_ports(bundle, tiny_bundle):
    real, tiny = Bundle.open(bundle), Bundle.open(tiny_bundle)
    assert real.manifest.presets.keys() == tiny.manifest.presets.keys()
    for name, part in real.parts.items():
        assert type(part.settings) is type(tiny.part(name).settings)
        assert part.graphs.keys() == tiny.part(name).graphs.keys()
        for graph, described in part.graphs.items() if name != "sam" else ():  # the tiny SAM has the original's ports
            for own, other in (
                (described.inputs, tiny.graph(graph).inputs),
                (described.outputs, tiny.graph(graph).outputs),
            ):
                assert [(n, each.dtype, len(each.shape)) for n, each in own.items()] == [
                    (n, each.dtype, len(each.shape)) for n, each in other.items()
                ]


@pytest.mark.parametrize("version", range(1, VOCABULARY_FORMAT + 1))
@pytest.mark.parametrize("preset", ["fast", "balanced", "accurate", "rpn"])
def test_a_vocabulary_of_the_real_models(engines, version, preset, cat):
    vocabulary = Vocabulary.load(STORED / f"vocabulary-{version}.npz")
    assert vocabulary.names == ("pet", "Pet", "café") and vocabulary.phrases == (("cat", "tabby cat"), ("café",))
    assert vocabulary.has_examples.tolist() == [False, True]
    assert_finds(engines[preset].detect(cat, vocabulary), "pet", CAT)
