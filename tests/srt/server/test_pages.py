"""A server on loopback without a key refuses web pages, and no other client."""

import asyncio
from unittest.mock import Mock

import httpx
import pytest

from radixlm_srt.server.app import create_app
from radixlm_srt.server.config import ServerConfig

OWN = "http://127.0.0.1:8000"
PAGE = "http://page.example"
REBOUND = "page.example:8000"
BROWSER = {"User-Agent": "Mozilla/5.0 (X11; Linux) Gecko/20100101", "Accept-Language": "en"}
BODY = b'{"prompt": "the"}'

FROM_PAGES = {
    "a form, or fetch": ("POST", BROWSER | {"Origin": PAGE}),
    "a sandboxed frame": ("POST", BROWSER | {"Origin": "null"}),
    "another local port": ("POST", BROWSER | {"Origin": "http://127.0.0.1:3000"}),
    "a preflight": ("OPTIONS", BROWSER | {"Origin": PAGE, "Access-Control-Request-Method": "POST"}),
    "an image": ("GET", BROWSER | {"Sec-Fetch-Site": "cross-site"}),
    "a local page's image": ("GET", BROWSER | {"Sec-Fetch-Site": "same-site"}),
    "an old browser's image": ("GET", BROWSER | {"Referer": f"{PAGE}/a"}),
    "an image at 0.0.0.0": ("GET", BROWSER | {"Host": "0.0.0.0:8000"}),
    "a rebound POST": ("POST", BROWSER | {"Host": REBOUND, "Origin": f"http://{REBOUND}"}),
    "a rebound GET": ("GET", BROWSER | {"Host": REBOUND}),
    "a rebound GET in disguise": ("GET", BROWSER | {"Host": REBOUND, "User-Agent": "curl/8"}),
    "a name like ours": ("GET", BROWSER | {"Host": "127.0.0.1.page.example:8000"}),
    "a malformed name": ("GET", BROWSER | {"Host": "[:x"}),
}
FROM_OTHERS = {
    "curl -d": ("POST", {"Content-Type": "application/x-www-form-urlencoded"}),
    "no content type": ("POST", {}),
    "a proxy's POST": ("POST", {"Host": "llm.example"}),
    "a proxy's GET": ("GET", {"Host": "llm.example:8000"}),
    "Node": ("GET", {"Host": REBOUND, "Accept-Language": "*", "Sec-Fetch-Mode": "cors"}),
    "an app by a proxy": ("GET", {"Host": "llm.example", "Accept-Language": "en"}),
    "PowerShell": ("GET", {"Host": "llm.example", "User-Agent": "Mozilla/5.0 PowerShell/7"}),
    "the address bar": ("GET", BROWSER | {"Sec-Fetch-Site": "none"}),
    "the server's own page": ("POST", BROWSER | {"Origin": OWN}),
    "the same, by name": ("GET", {"Host": "localhost:8000", "Sec-Fetch-Site": "same-origin"}),
    "the same, by IPv6": ("POST", {"Host": "[::1]:8000", "Origin": "http://[::1]:8000"}),
}


@pytest.fixture
def ask(tiny_engine, monkeypatch):
    """A function that gives the response of an app in this process, made with some options."""
    monkeypatch.setattr(tiny_engine._frontend.core, "observer", None)  # An app sets it.

    async def request(method, headers, url=OWN, path=None, **options):
        app = create_app(tiny_engine._frontend, ServerConfig(**options))
        path = path or ("/flush_cache" if method == "GET" else "/tokenize")
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return await client.request(method, url + path, headers=headers, content=BODY)

    return lambda *arguments, **options: asyncio.run(request(*arguments, **options))


@pytest.mark.parametrize("name", FROM_PAGES)
def test_a_page_is_refused(ask, name):
    response = ask(*FROM_PAGES[name])
    assert response.status_code == 403
    assert "--allow-origin" in response.json()["error"]["message"]


def test_a_page_is_refused_in_the_shape_of_the_api_that_it_calls(ask):
    reply = ask("POST", {"Origin": PAGE}, path="/v1/messages").json()
    assert (reply["type"], reply["error"]["type"]) == ("error", "permission_error")
    reply = ask("DELETE", {"Origin": PAGE}, path="/v1/responses/resp_1").json()
    assert reply["error"]["code"] == "origin_not_allowed"


@pytest.mark.parametrize("name", FROM_OTHERS)
def test_any_other_client_is_served(ask, name):
    assert ask(*FROM_OTHERS[name]).status_code == 200


def test_a_page_that_is_named_is_served(ask):
    named = [PAGE, f"http://{REBOUND}"]
    for name in ("a form, or fetch", "a preflight", "an old browser's image", "a rebound GET"):
        assert ask(*FROM_PAGES[name], allow_origin=named).status_code == 200
    assert ask(*FROM_PAGES["another local port"], allow_origin=named).status_code == 403
    assert ask(*FROM_PAGES["another local port"], allow_origin=["*"]).status_code == 200


def test_a_server_with_a_key_or_on_another_address_does_not_look(ask):
    headers = {"Origin": PAGE, "Authorization": "Bearer k"}
    assert ask("POST", headers, api_key="k").status_code == 200
    assert ask("POST", headers, host="0.0.0.0").status_code == 200
    assert ask("POST", headers, url="http://llm.example").status_code == 200


def test_the_front_of_replicas_refuses_pages_too():
    front = pytest.importorskip("radixlm_srt.replicas.front").Front(Mock(), ServerConfig())

    async def request(method, headers):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(front.app)) as client:
            return await client.request(method, f"{OWN}/flush_cache", headers=headers)

    for method, headers in FROM_PAGES.values():
        assert asyncio.run(request(method, headers)).status_code == 403
