"""/health_generate: finds out whether the model really computes."""

import asyncio

from ..common.errors import EngineError, GenerationError
from ..common.messages import Stats
from ..common.params import SamplingParams
from ..frontend.frontend import Frontend

PROBE = SamplingParams(max_tokens=1, temperature=0, cache_salt="health_generate")
PROBE_PROMPT = [0]
WAIT_SECONDS = 60  # One step of a large model on a CPU may be slow.
POLL_SECONDS = 0.02


async def check_generates(frontend: Frontend) -> None:
    """Raise EngineError unless the core makes progress.

    An idle core is asked for one token. A busy one is only watched, so the check neither waits in
    its queue nor adds to its load.
    """
    core = frontend.core
    before = _progress(core.stats)
    try:
        async with asyncio.timeout(WAIT_SECONDS):
            while core.open_jobs and _progress(core.stats) == before:
                await asyncio.sleep(POLL_SECONDS)
            core.check_alive()
            if _progress(core.stats) == before:
                await frontend.submit([PROBE_PROMPT], [PROBE]).get_async(whole=True)
    except TimeoutError:
        raise EngineError(f"The model has written no token for {WAIT_SECONDS} s") from None
    except GenerationError as error:
        raise EngineError(str(error)) from error


def _progress(stats: Stats) -> tuple[int, int]:
    return stats.prompt_tokens, stats.output_tokens
