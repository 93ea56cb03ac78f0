"""Loads a checkpoint's chat template, and renders chat messages into a prompt."""

import logging
from functools import partial
from pathlib import Path
from typing import Any, Final

import msgspec
from jinja2 import Template, TemplateSyntaxError

from headrace.core.errors import InvalidRequestError, LaunchError
from headrace.formats.checkpoint_json import read_object
from headrace.text.chat.conventions import PROBE_TOOLS, Tools, find_conventions, template_variables
from headrace.text.chat.image_parts import BARE_TEMPLATE
from headrace.text.chat.jinja import TemplateTooSlowError, compile_template, render_budget
from headrace.text.chat.message import Message, normalize_messages
from headrace.text.files import named_tokens, read_text, read_tokenizer_config

log = logging.getLogger(__name__)

# For `continue_final_message`, this text is appended to the last message, and the rendered prompt is cut where the text
# appears. If its trailing space is missing from the prompt, the template strips whitespace from messages, so the
# whitespace before the cut is stripped too.
_CONTINUE_MARK: Final = "HEADRACE_CONTINUES_HERE "


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class ChatTemplate:
    """A checkpoint's compiled chat templates, which render messages into a prompt.

    `sources` maps a name to Jinja source. The template named "tool_use" serves requests with tools, if there is one,
    and "default" serves the others. `special_tokens` holds template variables such as `bos_token`.
    `response_template` is the checkpoint's unchecked description of the model's output, if it has one.
    """

    def __init__(
        self, sources: dict[str, str], special_tokens: dict[str, str], response_template: object = None
    ) -> None:
        self._templates = _compile(sources)
        self.response_template = response_template
        self.source = "".join(sources[name] for name in self._templates)
        self._special_tokens = special_tokens
        self._conventions = {
            name: find_conventions(partial(self._try_run, template)) for name, template in self._templates.items()
        }

    def render(
        self,
        messages: list[Message],
        *,
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        template_kwargs: dict[str, Any] | None = None,
    ) -> str:
        """Returns the prompt. It includes its special tokens, so encode it with `add_special_tokens=False`."""
        name = self._choose(bool(tools))
        if not messages:
            raise InvalidRequestError("messages must hold at least one message.", "messages")
        normalized = normalize_messages(messages)
        last_text = normalized[-1]["content"]
        if continue_final_message:
            normalized[-1]["content"] += _CONTINUE_MARK
        kwargs = template_kwargs or {}
        if clashes := sorted(kwargs.keys() & {"messages", "tools", "add_generation_prompt"}):
            raise InvalidRequestError(f"chat_template_kwargs may not set {clashes[0]}.", "chat_template_kwargs")
        variables = template_variables(normalized, tools, self._conventions[name]) | kwargs
        variables["add_generation_prompt"] = add_generation_prompt and not continue_final_message
        prompt = self._run(self._templates[name], variables)
        return _cut_at_marker(prompt, last_text) if continue_final_message else prompt

    def probe(self, messages: list[Message], tools: Tools | None = PROBE_TOOLS, **options: Any) -> str:
        """Like `render`, by default with one dummy tool. Returns "" if the template rejects the messages."""
        try:
            return self.render(messages, tools=tools, **options)
        except InvalidRequestError:
            return ""

    def marker_text(self) -> str:
        """Returns text that contains every marker, such as `<|im_start|>`, that the template can write.

        The template's source is not enough, because a template may build a marker from a role's name. So the text also
        includes a few rendered conversations.
        """
        turns = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]
        samples = (turns, turns[1:], [*turns[1:3], {"role": "tool", "content": "a"}])
        return "\n".join((self.source, *self._special_tokens.values(), *map(self.probe, samples)))

    def _run(self, template: Template, variables: dict[str, Any]) -> str:
        try:
            with render_budget():
                return template.render({"documents": None} | self._special_tokens | variables)
        except TemplateTooSlowError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            # Encoding drops the lone surrogates that stand for images and masked characters; see `control_tokens.py`.
            cause = str(error).encode(errors="ignore").decode()
            raise InvalidRequestError(f"The chat template refused these messages: {cause}", "messages") from None

    def _try_run(self, template: Template, variables: dict[str, Any]) -> str:
        try:
            return self._run(template, variables)
        except TemplateTooSlowError:
            raise LaunchError("The template does not finish rendering even a short conversation.") from None
        except InvalidRequestError:
            return ""

    def _choose(self, has_tools: bool) -> str:
        name = "tool_use" if has_tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise InvalidRequestError(
                "This model has no usable chat template, so it cannot take messages. "
                "Send a plain prompt, or launch with --chat-template.",
                "messages",
            )
        return name


def load_chat_template(folder: str, override: str | None, images: bool = False, bare: bool = False) -> ChatTemplate:
    """Loads the template in the file `override`, or else the checkpoint's.

    A bad `override` stops the launch. If the checkpoint's template is missing or broken, only chat is disabled. With
    `bare`, a checkpoint that has no template gets `BARE_TEMPLATE`.
    """
    config = read_tokenizer_config(Path(folder))
    if override is not None:
        try:
            return ChatTemplate(_override_sources(Path(override)), named_tokens(config))
        except LaunchError as error:
            raise LaunchError(f"--chat-template: {error}") from None
    try:
        sources = _checkpoint_sources(Path(folder), config, images) or ({"default": BARE_TEMPLATE} if bare else {})
        return ChatTemplate(sources, named_tokens(config), config.get("response_template"))
    except LaunchError as error:
        log.warning("Chat is off, because the model's template is broken. %s", error)
        return ChatTemplate({}, named_tokens(config))


def _override_sources(path: Path) -> dict[str, str]:
    sources = _configured_sources(read_object(path)) if path.suffix == ".json" else {"default": read_text(path)}
    if "messages" not in sources.get("default", ""):
        raise LaunchError(f"{path} holds no Jinja template that reads `messages`.")
    return sources


def _checkpoint_sources(folder: Path, config: dict[str, Any], images: bool) -> dict[str, str]:
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (main := folder / "chat_template.jinja").exists():
        files["default"] = main
    if files:
        return {name: read_text(path) for name, path in files.items()}
    # `chat_template.json` belongs to an image processor, so a text model prefers the tokenizer's own template.
    if (images or not config.get("chat_template")) and (legacy := folder / "chat_template.json").exists():
        config = read_object(legacy)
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


def _cut_at_marker(prompt: str, last_text: str) -> str:
    before, marker, after = prompt.rpartition(_CONTINUE_MARK.rstrip())
    if not marker:
        problem = "The chat template drops the last of these messages, so continue_final_message cannot apply."
        raise InvalidRequestError(problem, "messages")
    # Before an empty text, the whitespace is the template's own, such as the line break after a header.
    return before if after.startswith(" ") or not last_text.strip() else before.rstrip()
