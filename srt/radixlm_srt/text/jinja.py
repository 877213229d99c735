"""Compiles a chat template in the Jinja that transformers gives it."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..common.errors import StartupError

GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")


def compile_template(source: str) -> tuple[jinja2.Template, jinja2.nodes.Template]:
    """Compile in a sandbox, with the settings and functions that transformers gives templates."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _tojson
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = _strftime_now
    # {% generation %} only marks the text to train on. An empty {% with %} renders the same.
    source = GENERATION_TAG.sub(r"\1with\2", source)
    try:
        return environment.from_string(source), environment.parse(source)
    except jinja2.TemplateSyntaxError as error:
        raise StartupError(
            f"The chat template has an error on line {error.lineno}: {error}. "
            "Give another as `chat_template`."
        ) from error


def _tojson(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Write JSON as models saw it in training. Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(form: str) -> str:
    return datetime.now().strftime(form)
