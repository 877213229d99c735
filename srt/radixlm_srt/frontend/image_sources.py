"""Gets an image's file from what a caller gave for it.

A string is always a URL. A path must be a `Path`, which no JSON can make, so no client of a server
can have a local file read.
"""

import base64
import http.client
import os
import socket
import threading
import time
from contextlib import closing, suppress
from urllib.parse import SplitResult, urljoin, urlsplit

from PIL.Image import Image

from ..common.errors import RequestError, StartupError
from ..common.image_files import MAX_FILE_BYTES, as_file, check_file_size

FETCH_SECONDS = 10  # for one image, with its redirects
MOST_REDIRECTS = 5
REDIRECTS = (301, 302, 303, 307, 308)
USUAL_PORTS = {"http": 80, "https": 443}

Host = tuple[str, int | None]  # with a port, or else on its scheme's usual one


def read_hosts(listed: str | None) -> frozenset[Host]:
    """Read the setting `image_hosts`."""
    hosts = set()
    for entry in filter(None, map(str.strip, (listed or "").split(","))):
        try:
            url = urlsplit(f"//{entry}")
            if url.netloc != entry or not url.hostname or "@" in entry or "*" in entry:
                raise ValueError(entry)
            hosts.add((url.hostname, url.port))
        except ValueError:
            wanted = "hosts such as example.com or example.com:8080, with commas between"
            raise StartupError(f"image_hosts must be {wanted}, not {entry!r}") from None
    return frozenset(hosts)


def file_of(source: object, hosts: frozenset[Host]) -> bytes:
    if isinstance(source, str):
        return _decode(source) if source[:5].lower() == "data:" else _fetch(source, hosts)
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, Image):
        return as_file(source)
    if not isinstance(source, os.PathLike):
        raise RequestError("It must be given as a URL or, in Python, a Path, bytes or a PIL image")
    try:
        with open(source, "rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise RequestError(f"Its file cannot be read ({error})") from None


def _decode(url: str) -> bytes:
    header, _, data = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise RequestError("A data: URL must be in base64, as in data:image/png;base64,...")
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except ValueError as error:
        raise RequestError(f"Its data is not valid base64 ({error})") from None


def _fetch(url: str, hosts: frozenset[Host]) -> bytes:
    deadline = time.monotonic() + FETCH_SECONDS
    try:
        for _ in range(MOST_REDIRECTS + 1):
            answer = _get(_allowed(url, hosts), deadline)
            if isinstance(answer, bytes):
                return answer
            url = urljoin(url, answer)
    except RequestError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = f"no answer in {FETCH_SECONDS} s" if time.monotonic() >= deadline else error
        raise RequestError(f"It could not be fetched ({cause})") from None
    raise RequestError(f"Its URL redirects more than {MOST_REDIRECTS} times")


def _allowed(text: str, hosts: frozenset[Host]) -> SplitResult:
    url = urlsplit(text)
    if url.scheme not in USUAL_PORTS:
        raise RequestError(
            "Its URL must begin with data:, http: or https:. A path is read only in Python, "
            "from a pathlib.Path"
        )
    usual = USUAL_PORTS[url.scheme]
    port = usual if url.port is None else url.port
    if (url.hostname, port) not in hosts and not (port == usual and (url.hostname, None) in hosts):
        raise RequestError(
            f"The host {url.netloc!r:.100} is not one of --image-hosts. Send a data: URL"
        )
    return url


def _get(url: SplitResult, deadline: float) -> bytes | str:
    """The file, or where the host redirects to. The connection is to the very host checked."""
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    port = url.port or USUAL_PORTS[url.scheme]
    seconds = max(deadline - time.monotonic(), 0.001)
    with closing(kind(url.hostname or "", port, timeout=seconds)) as connection:
        connection.connect()
        # A socket's timeout is for each read, so a host that trickles would never meet it.
        timer = threading.Timer(deadline - time.monotonic(), _hang_up, [connection.sock])
        timer.start()
        try:
            target = url._replace(scheme="", netloc="", fragment="").geturl()
            connection.request("GET", target or "/", headers={"User-Agent": "radixlm"})
            with connection.getresponse() as response:
                answer = _read(response)
        finally:
            timer.cancel()
    if time.monotonic() >= deadline:
        raise TimeoutError
    return answer


def _read(response: http.client.HTTPResponse) -> bytes | str:
    location = response.getheader("Location")
    if response.status in REDIRECTS and location:
        return location
    if response.status != 200:
        raise RequestError(f"Its host answered with the status {response.status}")
    check_file_size(response.length or 0)
    return response.read(MAX_FILE_BYTES + 1)


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
