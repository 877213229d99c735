"""/generate's `image_data`: images, each of which takes a placeholder's place in the text."""

from collections.abc import Sequence

from ...common.errors import RequestError
from ...common.params import SamplingParams
from ...frontend.frontend import Prompt
from ...frontend.images import MAX_IMAGES, PromptImages
from ...text.image_references import replace_placeholders
from ..service import Service

FIELD = "image_data"
# How each format's file begins, in base64. SGLang's clients send that without a URL around it.
BARE_BEGINNINGS = ("iVBORw0KGgo", "/9j/", "UklGR", "R0lGOD")
MAX_IMAGES_PER_REQUEST = 4 * MAX_IMAGES

ImageData = str | list[str | list[str] | None]


def encode_with_images(
    service: Service,
    prompts: Sequence[Prompt],
    single: bool,
    image_data: ImageData,
    params: Sequence[SamplingParams],
) -> list[Sequence[int]]:
    """Tokenise the prompts. ``single`` says that the request has one, and not a list."""
    sources = _of_each_prompt(image_data, len(prompts), single)
    if sum(map(len, sources)) > MAX_IMAGES_PER_REQUEST:
        raise RequestError(f"{FIELD} has more than {MAX_IMAGES_PER_REQUEST} images", FIELD)
    images = [PromptImages(service.frontend.images, own.cache_salt, FIELD) for own in params]
    expanded = list(map(_expand, prompts, sources, images))
    return list(map(PromptImages.placed, images, service.encode(expanded)))


def _of_each_prompt(image_data: ImageData, count: int, single: bool) -> list[list[str]]:
    if isinstance(image_data, str):
        return [[image_data]] * count
    entries = [[entry] if isinstance(entry, str) else entry or [] for entry in image_data]
    if single:
        return [[source for entry in entries for source in entry]]
    if len(entries) != count:
        raise RequestError(f"{FIELD} has {len(entries)} entries for {count} prompts", FIELD)
    return entries


def _expand(prompt: Prompt, sources: list[str], images: PromptImages) -> Prompt:
    if not sources:
        return prompt
    if not isinstance(prompt, str):
        raise RequestError(f"{FIELD} needs text, not input_ids", FIELD)
    images.check_count(len(sources))
    references = [images.add(_as_url(source)) for source in sources]
    return images.expand(replace_placeholders(prompt, images.known.placeholder, references, FIELD))


def _as_url(source: str) -> str:
    return f"data:;base64,{source}" if source.startswith(BARE_BEGINNINGS) else source
