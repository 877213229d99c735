"""Finds a model's chat template among its files, and fits the tokenizer to it."""

from dataclasses import replace
from pathlib import Path

from ..checkpoint.hub import TOOL_TEMPLATE, read_json
from ..common.errors import StartupError
from .chat_template import ChatTemplate
from .formats import find_format
from .formats.deepseek import DEEPSEEK_V3
from .formats.hermes import HERMES
from .shield import control_spellings
from .tokenizer import Tokenizer


def load_template(
    folder: Path,
    tokenizer: Tokenizer,
    override: str | None,
    trust_messages: bool = False,
    reply_format: str | None = None,
) -> ChatTemplate:
    """The model's template, or else ``override``, which is Jinja text or the path of a file.

    The tokenizer is made ready for what the template renders, and for the replies.
    """
    sources = _find_sources(folder, tokenizer, override)
    source = sources.get("default", "")
    tool_source = sources.get("tool_use", "")

    form = find_format(tool_source or source, reply_format)
    token_id = tokenizer.backend.token_to_id
    if form is DEEPSEEK_V3 and not reply_format and token_id(form.start) is None:
        form = HERMES  # R1's distilled models have its template, but not its tokens.
    if token_id(form.thought.close) is not None:
        form = replace(form, thinks=True)
    tokenizer.keep_in_text(form.parsed_tags)

    controls = []
    if not trust_messages:
        controls = control_spellings(tokenizer, source + tool_source, form.parsed_tags)
    tokenizer.expect_marks(controls)
    return ChatTemplate(source, tokenizer.named, controls, form, tool_source)


def _find_sources(folder: Path, tokenizer: Tokenizer, override: str | None) -> dict[str, str]:
    """A model's templates, by name."""
    if override is not None:
        is_jinja = "{{" in override or "{%" in override
        return {"default": override if is_jinja else _read_source(Path(override).expanduser())}

    paths = {"default": folder / "chat_template.jinja", "tool_use": folder / TOOL_TEMPLATE}
    if paths["default"].is_file():
        return {name: _read_source(path) for name, path in paths.items() if path.is_file()}

    of_processor = read_json(folder / "chat_template.json").get("chat_template")
    source = of_processor or tokenizer.settings.get("chat_template") or ""
    if isinstance(source, list):
        return {entry["name"]: entry["template"] for entry in source}
    return {"default": str(source)}


def _read_source(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"The chat template must be Jinja text or a UTF-8 file of it ({error})"
        ) from error
