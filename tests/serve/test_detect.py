"""What /detect answers, and what it refuses."""

import io
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from runtime import Example, Vocabulary
from runtime.serve.schema import MAX_BYTES, Detections
from tests.serve.serving import running, serving


def png(array):
    Image.fromarray(array).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("query", "prompts", "options"),
    [
        ("prompt=dog&prompt=dog&prompt=cat&threshold=0.01", ["dog", "dog", "cat"], {"threshold": 0.01}),
        ("prompt=猫&threshold=0", ["猫"], {"threshold": 0}),
        ("threshold=0&max_detections=5", None, {"threshold": 0, "max_detections": 5}),
        ("prompt=cat&prompt=eye&threshold=1&threshold=eye=0", ["cat", "eye"], {"threshold": {"cat": 1, "eye": 0}}),
        ("prompt=cat&threshold=0.05&masks=true", ["cat"], {"threshold": 0.05, "masks": True}),
        ("prompt=cat&threshold=0&tile=400", ["cat"], {"threshold": 0, "tile": 400}),
        (
            "prompt=cat&prompt=pet&threshold=0&exclusive=1&tile=0",
            ["cat", "pet"],
            {"threshold": 0, "exclusive": True, "tile": 0},
        ),
        (
            "prompt=cat&prompt=nose&threshold=0.02&inside=nose=cat",
            ["cat", "nose"],
            {"threshold": 0.02, "inside": {"nose": "cat"}},
        ),
    ],
)
def test_an_answer_equals_detects(client, engine, jpeg, query, prompts, options):
    expected = engine.detect(jpeg, prompts, **options).to_dict()
    assert expected["detections"]
    assert client.post(f"/detect?{query}", content=jpeg).json() == expected
    assert Detections.model_validate(expected).model_dump(mode="json", exclude_none=True) == expected


def test_a_large_multipart_file_needs_no_disk(client, engine, monkeypatch):
    image = png(np.random.default_rng(0).integers(0, 256, (700, 700, 3), np.uint8))
    assert len(image) > 2**20
    monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder")
    answer = client.post("/detect?prompt=cat&threshold=0", files={"image": image})
    assert answer.json() == engine.detect(image, "cat", 0).to_dict()


def test_examples_come_from_fields(client, engine, jpeg, coffee):
    query = {"prompt": "dog", "example": ["face=image@90,40,400,290", "cup=other"], "threshold": 0}
    answer = client.post("/detect", params=query, files={"image": jpeg, "other": png(coffee)})
    classes = {"dog": "dog", "face": Example(jpeg, (90, 40, 400, 290)), "cup": Example(coffee)}
    assert answer.json() == engine.detect(jpeg, classes, 0).to_dict()


def test_a_vocabulary_by_name(client, engine, jpeg, pets):
    answer = client.post("/detect?vocabulary=pets&threshold=0.05", content=jpeg).json()
    assert answer == engine.detect(jpeg, Vocabulary.load(pets), 0.05).to_dict()
    assert answer["detections"][0]["label"] == "feline"


def test_concurrent_requests_keep_their_own_prompts(client, engine, jpeg):
    names = ["cat", "tabby cat", "nose"] * 3
    with ThreadPoolExecutor(6) as pool:
        answers = pool.map(lambda name: client.post(f"/detect?prompt={name}&threshold=0", content=jpeg).json(), names)
    assert list(answers) == [engine.detect(jpeg, name, 0).to_dict() for name in names[:3]] * 3


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("prompts=cat", "no option 'prompts'"),
        ("prompt=", "is empty"),
        ("prompt=caf%E9", "not UTF-8"),
        ("prompt=a%00b", "not text"),
        ("prompt=" + "x" * 301, "at most 300"),
        ("&".join(["prompt=cat"] * 257), "at most 256"),
        ("prompt=cat&threshold=high", "threshold takes NUMBER"),
        ("prompt=cat&threshold=nan", "from 0 to 1"),
        ("prompt=cat&threshold=dog=0.5", "not one of the prompts"),
        ("max_detections=1001", "max_detections"),
        ("max_detections=101&masks=1", "at most 100"),
        ("prompt=cat&inside=cat", "PART=PARENT"),
        ("prompt=cat&inside=cat=box", "not one of the prompts"),
        ("tile=1", "from 128"),
        ("vocabulary=farm", "This server has: pets"),
        ("vocabulary=pets&prompt=cat", "not both"),
        ("example=cat", "NAME=IMAGE"),
        ("example=cat=image@900,900,950,950", "covers none"),
    ],
    ids=lambda each: each[:30],
)
def test_bad_options_name_their_cause(client, jpeg, query, cause):
    answer = client.post(f"/detect?{query}", content=jpeg)
    assert answer.status_code == 422
    assert cause in answer.json()["detail"]


def test_bad_uploads_name_their_cause(client, jpeg):
    for cause, request in {
        "There is no image": {},
        "Cannot read the image": {"content": jpeg[:2000]},
        "field `image`": {"files": {"file": jpeg}},
        "several files": {"files": [("image", jpeg), ("image", jpeg)]},
        "options in the query": {"files": {"image": jpeg}, "data": {"prompt": "cat"}},
        "Nothing uses": {"files": {"image": jpeg, "second": jpeg}},
        "Cannot read the form": {"content": jpeg, "headers": {"Content-Type": "multipart/form-data"}},
        "more than 64 tiles": {"content": png(np.zeros((1200, 1200), np.uint8)), "params": {"tile": 128}},
    }.items():
        answer = client.post("/detect", **request)
        assert answer.status_code == 422, cause
        assert cause in answer.json()["detail"]


def test_a_request_over_the_limit_gets_413(client):
    large = bytes(MAX_BYTES + 1)
    for request in ({"content": large}, {"content": iter([large])}, {"files": {"image": large}}):
        answer = client.post("/detect", headers={"Connection": "close"}, **request)
        assert (answer.status_code, answer.json()["detail"]) == (413, "The request is over 25 MB. Shrink the image.")


def test_no_request_reads_a_path_or_url(client, jpeg, cat_file, pets):
    for source in (str(cat_file), f"{client.base_url}/health"):
        answers = [
            client.post("/detect", content=source),
            client.post("/detect", files={"image": (None, source)}),
            client.post("/detect", params={"image": source}),
            client.post("/detect", params={"example": f"cat={source}"}, content=jpeg),
        ]
        assert [each.status_code for each in answers] == [422] * 4
    assert client.post("/detect", params={"vocabulary": str(pets)}, content=jpeg).status_code == 422
    assert client.get("/page/%2e%2e/app.py").status_code == 404


def test_metrics_count_requests_by_status(searcher, jpeg):
    with serving(searcher) as client:
        for body in (jpeg, jpeg, b"junk"):
            client.post("/detect?prompt=secret", content=body)
        text = client.get("/metrics").text
    assert {
        'ovdet_requests_total{status="200"} 2.0',
        'ovdet_requests_total{status="422"} 1.0',
        "ovdet_request_seconds_count 2.0",
        "ovdet_requests_in_progress 0.0",
    } <= set(text.splitlines())
    assert "secret" not in text


def test_openapi_describes_the_real_answers(client):
    route = client.get("/openapi.json").json()["paths"]["/detect"]["post"]
    shapes = {
        status: each["content"]["application/json"]["schema"]["$ref"] for status, each in route["responses"].items()
    }
    assert shapes.pop("200").endswith("/Detections")
    assert {"413", "422", "503"} <= shapes.keys()
    assert all(each.endswith("/Problem") for each in shapes.values())
    assert {"prompt", "threshold", "masks", "tile"} <= {each["name"] for each in route["parameters"]}


def test_the_documented_service_of_ones_own(bundle, engine, jpeg):
    page, names = (Path(__file__).parents[2] / "docs/deployment.md").read_text(), {}
    exec(re.search(r"## In your own service.*?```python\n(.*?)```", page, re.DOTALL)[1], names)
    with names["engine"], running(names["app"]) as client:
        assert client.post("/detect?prompt=cat", files={"image": jpeg}).json() == engine.detect(jpeg, "cat").to_dict()
        assert client.post("/detect?prompt=cat", files={"image": b"junk"}).status_code == 422
