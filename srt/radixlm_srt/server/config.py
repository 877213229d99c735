"""A server's settings. docs/server.md describes each."""

from dataclasses import dataclass
from pathlib import Path

from ..common.errors import StartupError


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    served_model_name: str | None = None
    allow_origin: list[str] | None = None
    max_queue: int = 4096
    max_restarts: int = 3
    drain_seconds: int = 60
    profile_dir: Path | None = None
    replicas: int | None = None
    ray_address: str | None = None

    def __post_init__(self) -> None:
        if self.api_key is not None and not self.api_key.strip():
            raise StartupError("The API key is empty. Give one, or leave it out to serve without.")
        if not 0 <= self.port < 2**16:
            raise StartupError(f"port must be from 0 to 65535, not {self.port}")
        for name in ("replicas", "max_queue", "drain_seconds"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise StartupError(f"{name} must be a positive integer, not {value!r}")

    def make_profile_dir(self) -> None:
        """For the process that will write there, before it loads a model, so that a bad path is reported at once."""
        if self.profile_dir:
            self.profile_dir.mkdir(parents=True, exist_ok=True)
