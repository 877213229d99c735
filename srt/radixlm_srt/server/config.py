"""A server's settings."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from ..common.config import POSITIVE, MustBe
from ..common.errors import StartupError
from ..common.fields import check_fields

PORT = MustBe("from 0 to 65535", lambda value: 0 <= value < 2**16)


def _check_key(key: str, name: str) -> str:
    if not key.strip():
        raise StartupError("The API key is empty. Give one, or leave it out to serve without.")
    return key


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """A server's options, as docs/server.md describes them."""

    host: str = "127.0.0.1"
    port: Annotated[int, PORT] = 8000
    api_key: Annotated[str | None, _check_key] = None
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None
    served_model_name: str | None = None
    other_model_names: tuple[str, ...] = ()  # that requests may use too
    access_log: bool = False
    allow_origin: list[str] | None = None
    max_queue: Annotated[int, POSITIVE] = 4096
    max_restarts: int = 3
    drain_seconds: Annotated[int, POSITIVE] = 60
    profile_dir: Path | None = None
    weights_dir: Path | None = None
    replicas: Annotated[int | None, POSITIVE] = None
    ray_address: str | None = None

    def __post_init__(self) -> None:
        check_fields(self, ServerConfig)
        if self.weights_dir is not None:
            self._check_weights_dir(self.weights_dir)

    def _check_weights_dir(self, folder: Path) -> None:
        if not self.api_key:
            raise StartupError(
                "--weights-dir lets clients change the model, so it needs a key. "
                "Give --api-key, or set RADIXLM_API_KEY."
            )
        if self.replicas or self.ray_address:
            raise StartupError(
                "--weights-dir cannot be used with replicas: one that Ray replaced would serve "
                "the first weights beside the others. Run a server for each engine."
            )
        if not folder.is_dir():
            raise StartupError(f"--weights-dir {folder} is not a folder.")

    def check_certificate(self) -> None:
        """Refuse a certificate that cannot be served, before a model is loaded for nothing."""
        if self.ssl_keyfile and not self.ssl_certfile:
            raise StartupError("--ssl-keyfile needs --ssl-certfile")
        if not self.ssl_certfile:
            return
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            # Without a password, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(self.ssl_certfile, self.ssl_keyfile, password="")
        except OSError as error:
            raise StartupError(
                "--ssl-certfile and --ssl-keyfile must be PEM files of a certificate and its key, "
                f"with no password ({error})"
            ) from error

    def make_profile_dir(self) -> None:
        """Make the folder for traces, if there is to be one.

        The process that will write there calls this before it loads a model, so that a bad path is
        reported at once.
        """
        if self.profile_dir:
            self.profile_dir.mkdir(parents=True, exist_ok=True)
