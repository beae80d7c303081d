import io

import pytest
from PIL import Image

from runtime.serve.searcher import Searcher
from tests.serve.serving import serving


@pytest.fixture(scope="session")
def pets(engine, tmp_path_factory):
    file = tmp_path_factory.mktemp("serve") / "pets.npz"
    engine.vocabulary({"dog": ["dog"], "feline": ["cat", "kitten"]}).save(file)
    return file


@pytest.fixture(scope="session")
def searcher(engine, pets):
    return Searcher(engine, {"pets": pets}, local=True)


@pytest.fixture(scope="module")
def client(searcher):
    with serving(searcher) as opened:
        yield opened


@pytest.fixture(scope="session")
def jpeg(cat):
    Image.fromarray(cat).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()
