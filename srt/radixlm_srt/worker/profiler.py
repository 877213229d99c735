"""Records a torch.profiler trace of the core."""

from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile


class Profiler:
    def __init__(self, device: torch.device) -> None:
        self._activities = [ProfilerActivity.CPU]
        if device.type == "cuda":
            self._activities.append(ProfilerActivity.CUDA)
        self._profile: profile | None = None

    def start(self) -> None:
        if self._profile is not None:
            raise RuntimeError("A profile is already being recorded")
        self._profile = profile(activities=self._activities)
        self._profile.start()

    def stop(self, path: str) -> None:
        if self._profile is None:
            raise RuntimeError("No profile is being recorded")
        recorded = self._profile
        self._profile = None
        recorded.stop()
        recorded.export_chrome_trace(path)
        if not Path(path).is_file():  # The exporter only logs a failure.
            raise OSError(f"The trace could not be written to {path}")
