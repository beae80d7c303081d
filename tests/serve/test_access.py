"""Tokens, other sites and host names."""

import pytest
from typer.testing import CliRunner

from runtime import InputError
from runtime.cli import app
from runtime.serve.server import listen
from tests.serve.serving import serving


def test_the_token_guards_all_but_health_and_static_files(searcher, jpeg):
    with serving(searcher, token="s3cret") as client:

        def statuses(**headers):
            answers = [client.get(path, headers=headers) for path in ("/info", "/metrics")]
            return {each.status_code for each in [*answers, client.post("/detect", content=jpeg, headers=headers)]}

        assert statuses() == {401}
        for wrong in (b"Bearer s3cre", b"Basic s3cret", b"Bearer", b"Bearer \xe9"):
            assert statuses(Authorization=wrong) == {401}
        assert statuses(Authorization="bearer s3cret", Host="detector.test") == {200}
        assert statuses(Authorization="Bearer s3cret", Origin="https://other.test") == {403}
        assert {client.get(path).status_code for path in ("/health", "/", "/page/main.js", "/docs")} == {200}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:3000", "Host": "localhost:8000"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": "http://rebound.test:8000", "Host": "rebound.test:8000", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Host": "127.0.0.1.rebound.test"}, 403),
        ({"Origin": "http://localhost:8000", "Host": "localhost:8000"}, 200),
        ({"Origin": "https://proxy.test", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "[::1]:8000"}, 200),
    ],
)
def test_other_sites_are_refused(client, jpeg, headers, status):
    answer = client.post("/detect?prompt=cat", content=jpeg, headers=headers)
    assert answer.status_code == status
    assert "access-control-allow-origin" not in answer.headers


def test_a_host_name_can_be_allowed(searcher):
    with serving(searcher, hosts=["Detector"]) as client:
        assert client.get("/info", headers={"Host": "detector:8000"}).status_code == 200
        assert "--allow-host other" in client.get("/info", headers={"Host": "other:8000"}).json()["detail"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--host", "0.0.0.0"], "OVDET_TOKEN"),
        (["--host", "0"], "OVDET_TOKEN"),
        (["--host", "0.0.0.0", "--token", " "], "A token is made of"),
        (["--vocabulary", "pets.npz"], "NAME=FILE"),
    ],
)
def test_the_command_refuses_before_it_loads_anything(arguments, cause, tmp_path):
    result = CliRunner().invoke(app, ["serve", "--bundle", str(tmp_path), *arguments], env={"OVDET_TOKEN": ""})
    assert isinstance(result.exception, InputError)
    assert cause in str(result.exception)


def test_a_port_in_use_is_named():
    with listen("127.0.0.1", 0, False) as taken, pytest.raises(InputError, match=r"port \d+: Address already in use"):
        listen(*taken.getsockname(), False)
