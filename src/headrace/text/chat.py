"""Turns chat messages into a prompt, with the checkpoint's own template."""

import logging
from pathlib import Path
from typing import Any, Final

import msgspec
from jinja2 import Template, TemplateSyntaxError

from headrace.core.errors import InvalidRequestError, LaunchError
from headrace.text.files import named_tokens, read_json, read_text, read_tokenizer_config
from headrace.text.image_parts import IMAGE_MARK, as_parts
from headrace.text.jinja import compile_template

log = logging.getLogger(__name__)

# Appended to a message that is to be continued. If its space is gone afterwards, the template trims content.
_CUT: Final = "HEADRACE_CONTINUES_HERE "
_REASONING_KEYS: Final = ("reasoning_content", "thinking", "reasoning")


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class ChatTemplate:
    def __init__(self, sources: dict[str, str], special_tokens: dict[str, str], images: bool = False) -> None:
        self._templates = _compile(sources)
        self.source = "".join(sources[name] for name in self._templates)  # tells which formats the model knows
        self._special_tokens = special_tokens
        self._images = images
        self._always_parts = False
        self._always_parts = images and not self._shows_strings()

    def render(
        self,
        messages: list[dict[str, Any]],
        *,
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        template_kwargs: dict[str, Any] | None = None,
    ) -> str:
        """The prompt holds its own special tokens, so encode it with `add_special_tokens=False`."""
        template = self._choose(bool(tools))
        if not messages:
            raise InvalidRequestError("messages must hold at least one message.", "messages")
        plain = plain_messages(messages)
        if continue_final_message:
            plain[-1]["content"] += _CUT
        for message in plain if self._images else ():
            if self._always_parts or IMAGE_MARK in message["content"]:
                message["content"] = as_parts(message["content"])
        request = {
            "messages": plain,
            "tools": tools or None,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
        }
        if clashes := sorted(request.keys() & (template_kwargs or {})):
            raise InvalidRequestError(f"chat_template_kwargs may not set {clashes[0]}.", "chat_template_kwargs")
        try:
            prompt = template.render({"documents": None, **self._special_tokens, **(template_kwargs or {}), **request})
        except Exception as error:  # a template is a program, and can fail in any way
            cause = str(error).replace(IMAGE_MARK, "")
            raise InvalidRequestError(f"The chat template refused these messages: {cause}", "messages") from None
        return _cut_at_marker(prompt) if continue_final_message else prompt

    def _shows_strings(self) -> bool:
        """Some processors' templates read content only as a list of parts."""
        try:
            return "probe_content" in self.render([{"role": "user", "content": "probe_content"}])
        except InvalidRequestError:
            return False

    def _choose(self, has_tools: bool) -> Template:
        name = "tool_use" if has_tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise InvalidRequestError(
                "This model has no usable chat template, so it cannot take messages. "
                "Send a plain prompt, or launch with --chat-template.",
                "messages",
            )
        return self._templates[name]


def load_chat_template(folder: str, override: str | None, images: bool = False) -> ChatTemplate:
    """A model whose own template is missing or broken still serves plain prompts."""
    config = read_tokenizer_config(Path(folder))
    if override is not None:
        try:
            return ChatTemplate(_override_sources(Path(override)), named_tokens(config), images)
        except LaunchError as error:
            raise LaunchError(f"--chat-template: {error}") from None
    try:
        return ChatTemplate(_checkpoint_sources(Path(folder), config, images), named_tokens(config), images)
    except LaunchError as error:
        log.warning("Chat is off, because the model's template is broken. %s", error)
        return ChatTemplate({}, named_tokens(config))


def _override_sources(path: Path) -> dict[str, str]:
    sources = _configured_sources(read_json(path)) if path.suffix == ".json" else {"default": read_text(path)}
    if "messages" not in sources.get("default", ""):
        raise LaunchError(f"{path} holds no Jinja template that reads `messages`.")
    return sources


def _checkpoint_sources(folder: Path, config: dict[str, Any], images: bool) -> dict[str, str]:
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (main := folder / "chat_template.jinja").exists():
        files["default"] = main
    if files:
        return {name: read_text(path) for name, path in files.items()}
    # This file belongs to a processor, so for a text model the tokenizer's own template comes first.
    if (images or not config.get("chat_template")) and (older := folder / "chat_template.json").exists():
        config = read_json(older)
    return _configured_sources(config)


def _configured_sources(config: dict[str, Any]) -> dict[str, str]:
    try:
        entry = msgspec.convert(config.get("chat_template") or [], str | list[_NamedTemplate] | dict[str, str])
    except msgspec.ValidationError as error:
        raise LaunchError(f"chat_template is neither a template nor a list of named ones: {error}.") from None
    if isinstance(entry, list):
        return {named.name: named.template for named in entry}
    return {"default": entry} if isinstance(entry, str) else entry


def _compile(sources: dict[str, str]) -> dict[str, Template]:
    try:
        return {name: compile_template(sources[name]) for name in ("default", "tool_use") if name in sources}
    except TemplateSyntaxError as error:
        raise LaunchError(f"Line {error.lineno} of the template is not valid Jinja: {error.message}") from None


def plain_messages(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [_plain_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _plain_message(message: Any, where: str) -> dict[str, Any]:
    """A copy in the one form that templates expect: text content, no nulls, tool arguments as objects."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise _refuse(f"{where} must be an object with a role")
    plain = {key: value for key, value in message.items() if value is not None}
    plain["content"] = _plain_content(plain.get("content", ""), f"{where}.content")
    if calls := plain.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise _refuse(f"{where}.tool_calls must be a list")
        plain["tool_calls"] = [_plain_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    if key := next((key for key in _REASONING_KEYS if key in plain), None):
        plain = {"reasoning_content": plain[key], "thinking": plain[key]} | plain
    return plain


def _plain_content(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise _refuse(f"{where} must be a string or a list of parts")
    for index, part in enumerate(content):
        if not isinstance(part, dict):
            raise _refuse(f"{where}[{index}] must be an object with a type")
        if part.get("type") != "text":
            raise _refuse(f"{where}[{index}] has type {part.get('type')!r}, but this model takes only text")
        if not isinstance(part.get("text"), str):
            raise _refuse(f"{where}[{index}].text must be a string")
    return "".join(part["text"] for part in content)


def _plain_call(call: Any, where: str) -> dict[str, Any]:
    if not isinstance(call, dict):
        raise _refuse(f"{where} must be an object")
    function = call.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("arguments"), str):
        return call
    try:
        arguments = msgspec.json.decode(function["arguments"].strip() or "{}")
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise _refuse(f"{where}.function.arguments is not JSON: {error}") from None
    return call | {"function": function | {"arguments": arguments}}


def _cut_at_marker(prompt: str) -> str:
    before, marker, after = prompt.rpartition(_CUT.rstrip())
    if not marker:
        raise _refuse("The chat template drops the last of these messages, so continue_final_message cannot apply")
    return before if after.startswith(" ") else before.rstrip()


def _refuse(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"{problem}.", "messages")
