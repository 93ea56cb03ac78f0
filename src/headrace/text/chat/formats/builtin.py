"""The chat formats that have a name. A template in any other format gets a description that is inferred from it."""

from typing import Final

from msgspec.structs import replace

from headrace.text.chat.formats.description import (
    CallForm,
    ChatFormat,
    GemmaArguments,
    JsonArguments,
    JsonCall,
    OneOf,
    Part,
    PythonArguments,
    ReasoningFormat,
    Slot,
    TagArguments,
)

NAME, ID, INDEX, KEY, TYPE, VALUE = Slot.NAME, Slot.ID, Slot.INDEX, Slot.KEY, Slot.TYPE, Slot.VALUE
JSON: Final = JsonArguments()

_BAR: Final = "\N{FULLWIDTH VERTICAL LINE}"
_HERMES_CALL: Final = CallForm(("<tool_call>\n", JsonCall(), "\n</tool_call>"), separator="\n")


def _calls(*forms: CallForm) -> ChatFormat:
    return ChatFormat(calls=forms)


def _listed(call: tuple[Part, ...], start: str = "", end: str = "") -> CallForm:
    """Returns the form of a list in JSON or Python, between two markers."""
    return CallForm(call, start=f"{start}[", separator=", ", end=f"]{end}")


def _function_tags(tag: str, padding: str) -> CallForm:
    arguments = TagArguments(("<parameter=", KEY, f">{padding}", VALUE, f"{padding}</parameter>\n"))
    return CallForm((f"<{tag}>\n<function=", NAME, ">\n", arguments, f"</function>\n</{tag}>"), separator="\n")


def _deepseek(before_name: str, before_arguments: str, after_arguments: str, separator: str) -> ChatFormat:
    def marked(text: str) -> str:
        return text.replace("<", f"<{_BAR}tool▁").replace(">", f"{_BAR}>")

    parts = (marked(f"<call▁begin>{before_name}"), NAME, marked(before_arguments), JSON)
    close = marked(f"{after_arguments}<call▁end>")
    return _calls(CallForm((*parts, close), marked("<calls▁begin>"), separator, marked("<calls▁end>")))


def _dsml(section: str, language: str = "DSML", gap: str = "") -> ChatFormat:
    ns = f"{_BAR}{language}{_BAR}{gap}"
    parts = (f'<{ns}parameter name="', KEY, '" string="', TYPE, '">', VALUE, f"</{ns}parameter>\n")
    call = (f'<{ns}invoke name="', NAME, '">\n', TagArguments(parts, "", "true", "false"), f"</{ns}invoke>")
    return _calls(CallForm(call, f"<{ns}{section}>\n", "\n", f"\n</{ns}{section}>"))


def _invoke_tags(ns: str) -> tuple[Part, ...]:
    arguments = TagArguments((f'<{ns}parameter name="', KEY, '">', VALUE, f"</{ns}parameter>\n"))
    return f'<{ns}invoke name="', NAME, '">\n', arguments, f"</{ns}invoke>"


def _invoke_section(tag: str) -> CallForm:
    return CallForm(_invoke_tags(""), f"<{tag}>\n", "\n", f"\n</{tag}>")


def _key_value_tags(tag: str, gap: str, prefix: str = "arg", after_name: str = "") -> CallForm:
    parts = (f"<{prefix}_key>", KEY, f"</{prefix}_key>{gap}<{prefix}_value>", VALUE, f"</{prefix}_value>{gap}")
    return CallForm((f"<{tag}>", NAME, after_name + gap, TagArguments(parts), f"</{tag}>"), separator=gap)


def _glm(gap: str) -> ChatFormat:
    return _calls(_key_value_tags("tool_call", gap), _HERMES_CALL)


def _in_section(tag: str, form: CallForm) -> CallForm:
    return replace(form, start=f"<{tag}>\n", end=f"\n</{tag}>")


def _step3() -> ChatFormat:
    opener, *rest = _invoke_tags("steptml:")
    begin, end = (f"<{_BAR}tool_call_{word}{_BAR}>" for word in ("begin", "end"))
    call = (f"{begin}function<{_BAR}tool_sep{_BAR}>{opener}", *rest, end)
    return _calls(CallForm(call, f"<{_BAR}tool_calls_begin{_BAR}>\n", "\n", f"\n<{_BAR}tool_calls_end{_BAR}>"))


def _minimax_m3() -> ChatFormat:
    ns = "]<]minimax[>["
    arguments = TagArguments((f"{ns}<", KEY, ">", VALUE, f"{ns}</", KEY, ">"), item_key="item")
    call = (f'{ns}<invoke name="', NAME, '">', arguments, f"{ns}</invoke>")
    return ChatFormat(
        reasoning=ReasoningFormat("<mm:think>", "</mm:think>"),
        calls=(CallForm(call, f"{ns}<tool_call>\n", "\n", f"\n{ns}</tool_call>"),),
    )


def _kimi_k3() -> ChatFormat:
    parts = ('<|open|>argument key="', KEY, '" type="', TYPE, '"<|sep|>', VALUE, "<|close|>argument<|sep|>")
    call = ('<|open|>call tool="', NAME, '" index="', INDEX, '"<|sep|>', TagArguments(parts), "<|close|>call<|sep|>")
    return ChatFormat(
        reasoning=ReasoningFormat("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
        calls=(CallForm(call, "<|open|>tools<|sep|>", "", "<|close|>tools<|sep|>", first_index=1),),
        text_starts=("<|open|>response<|sep|>",),
        text_ends=("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    )


def _harmony() -> ChatFormat:
    """Returns gpt-oss's format. The header of a call has a channel and a recipient, in either order."""
    channel, to, message = "<|channel|>commentary", " to=functions.", "<|message|>"
    content_type = OneOf((" json", " <|constrain|>json", "<|constrain|>json", " <|constrain|> json", ""))
    return ChatFormat(
        reasoning=ReasoningFormat(f"<|channel|>analysis{message}", "<|end|>"),
        calls=(
            CallForm((to, NAME, channel, content_type, message, JSON), separator=None),
            CallForm((channel + to, NAME, content_type, message, JSON), separator=None),
        ),
        text_starts=(f"<|channel|>final{message}", f"<|channel|>final <|constrain|>json{message}", channel + message),
        text_ends=("<|end|>", "<|return|>", "<|call|>"),
        message_start="<|start|>assistant",
    )


def _beam() -> ChatFormat:
    """Returns harmony's messages, but with tags for a call's arguments."""
    arguments = TagArguments(('<rfl:parameter name="', KEY, '">\n', VALUE, "\n</rfl:parameter>"), separator="\n")
    call = (" to=", NAME, "<|channel|>analysis <|constrain|>xml<|message|>", arguments)
    return replace(_harmony(), calls=(CallForm(call, separator="<|end|><|start|>assistant"),))


HERMES: Final = _calls(_HERMES_CALL)
HARMONY: Final = _harmony()

FORMATS: Final[dict[str, ChatFormat]] = {
    "apertus2509": ChatFormat(
        reasoning=ReasoningFormat("<|inner_prefix|>", "<|inner_suffix|>"),
        calls=(_listed((JsonCall(name_key=None),), "<|tools_prefix|>", "<|tools_suffix|>"),),
    ),
    "apriel": ChatFormat(
        reasoning=ReasoningFormat("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
        calls=(_listed((JsonCall(id_key="id"),), "<tool_calls>", "</tool_calls>"),),
        text_ends=("[END FINAL RESPONSE]",),
    ),
    "cohere_command4": ChatFormat(
        reasoning=ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>"),
        calls=(
            CallForm(
                (JsonCall("tool_name", "parameters", "tool_call_id", id_first=True),),
                start="<|START_ACTION|>[\n    ",
                separator=",\n    ",
                end="\n]<|END_ACTION|>",
            ),
        ),
        text_starts=("<|START_TEXT|>", "<|START_RESPONSE|>"),
        text_ends=("<|END_TEXT|>", "<|END_RESPONSE|>"),
    ),
    "deepseekv3": _deepseek("function<sep>", "\n```json\n", "\n```", separator="\n"),
    "deepseekv31": _deepseek("", "<sep>", "", separator=""),
    "deepseekv32": _dsml("function_calls"),
    "deepseekv4": _dsml("tool_calls"),
    "deepseekv41": _dsml("calls", gap=" "),
    "dots": _calls(_invoke_section("dots_function_call")),
    "ernie55": ChatFormat(
        reasoning=ReasoningFormat("<ernie:think>", "</ernie:think>"), calls=(_invoke_section("ernie:tool_call"),)
    ),
    "functionary_v31": _calls(CallForm(("<function=", NAME, ">", JSON, "</function>"))),
    "functionary_v32": ChatFormat(
        calls=(CallForm((NAME, "\n", JSON), separator=">>>"),), text_starts=("all\n",), message_start=">>>"
    ),
    "gemma4": ChatFormat(
        # With reasoning off, Gemma 4's template writes an empty block to start a turn, but none after a tool's result.
        reasoning=ReasoningFormat("<|channel>thought", "<channel|>", unasked=True),
        calls=(CallForm(("<|tool_call>call:", NAME, GemmaArguments(), "<tool_call|>")),),
    ),
    "gigachat3": _calls(
        CallForm(("<|function_call|>", JsonCall()), separator=None),
        CallForm(("<|message_sep|>\n\nfunction call<|role_sep|>\n", JsonCall()), separator=None),
    ),
    "gigachat35": _dsml("tool_calls", language="GCML"),
    "glm4": ChatFormat(calls=(CallForm((NAME, "\n", JSON), separator="<|assistant|>"),), message_start="<|assistant|>"),
    "glm45": _glm(gap="\n"),
    "glm47": _glm(gap=""),
    "gpt-oss": HARMONY,
    "beam": _beam(),  # It comes after gpt-oss, which is the name to report for the markers that the two share.
    "granite": ChatFormat(
        calls=(_listed((JsonCall(),), "<|tool_call|>"),), text_starts=("<response>",), text_ends=("</response>",)
    ),
    "hermes": HERMES,
    "hunyuan": _calls(_in_section("tool_calls", _key_value_tags("tool_call", "\n", after_name="<tool_sep>"))),
    "inkling": ChatFormat(
        reasoning=ReasoningFormat("<|content_thinking|>", "<|end_message|>"),
        calls=(
            CallForm(
                (NAME, "<|content_invoke_tool_json|>", JsonCall(arguments_key="args"), "<|end_message|>"),
                separator="<|message_model|>",
            ),
        ),
        text_starts=("<|content_text|>",),
        text_ends=("<|end_message|>", "<|content_model_end_sampling|>"),
        message_start="<|message_model|>",
    ),
    "interns1": _calls(
        CallForm(
            ("<|action_start|>", OneOf((" ", "")), "<|plugin|>\n", JsonCall("name", "parameters"), "<|action_end|>")
        )
    ),
    "iquest_q1": _calls(_key_value_tags("iquest_tool_call", gap="")),
    "k2_horizon": ChatFormat(
        # The template opens other markers for a medium or a low reasoning effort.
        reasoning=ReasoningFormat(
            "<ifm|think>",
            "</ifm|think>",
            variants=tuple((f"<ifm|think_{pace}>", f"</ifm|think_{pace}>") for pace in ("fast", "faster")),
        ),
        calls=(_in_section("ifm|tool_calls", _key_value_tags("ifm|tool_call", "\n", prefix="ifm|arg")),),
    ),
    "kimi_k2": _calls(
        CallForm(
            (
                "<|tool_call_begin|>functions.",
                NAME,
                ":",
                INDEX,
                "<|tool_call_argument_begin|>",
                JSON,
                "<|tool_call_end|>",
            ),
            start="<|tool_calls_section_begin|>",
            end="<|tool_calls_section_end|>",
        )
    ),
    "kimi_k3": _kimi_k3(),
    "lfm2": _calls(_listed((NAME, PythonArguments()), "<|tool_call_start|>", "<|tool_call_end|>")),
    "llama3": _calls(
        CallForm((JsonCall(arguments_key="parameters"),), separator="; "),
        CallForm(("<|python_tag|>", JsonCall(arguments_key="parameters")), separator="; "),
    ),
    "minicpm5": _calls(
        CallForm(
            (
                '<function name="',
                NAME,
                '">',
                TagArguments(('<param name="', KEY, '">', VALUE, "</param>"), cdata=True),
                "</function>",
            ),
            separator="\n",
        )
    ),
    "minimax-m2": _calls(_invoke_section("minimax:tool_call")),
    "minimax-m3": _minimax_m3(),
    "mistral": _calls(
        _listed((JsonCall(id_key="id"),), "[TOOL_CALLS]"),
        CallForm(("[TOOL_CALLS]", NAME, "[ARGS]", JSON)),
        CallForm(("[TOOL_CALLS]", NAME, "[CALL_ID]", ID, "[ARGS]", JSON)),
    ),
    "muse": ChatFormat(
        reasoning=ReasoningFormat("to=self<|message|>", "<|eom|>"),
        calls=(
            CallForm(
                (
                    " to=",
                    NAME,
                    "<|message|><atem:function_calls>\n",
                    *_invoke_tags("atem:"),
                    "\n</atem:function_calls>",
                ),
                separator="<|eom|><|start|>assistant",
            ),
        ),
        text_starts=(" to=user<|message|>", " to=commentary<|message|>", "<|message|>"),
        text_ends=("<|eom|>", "<|eot|>"),
        message_start="<|start|>assistant",
    ),
    "nemotron": _calls(_listed((JsonCall(),), "<TOOLCALL>", "</TOOLCALL>")),
    "pythonic": _calls(
        _listed((NAME, PythonArguments())), _listed((NAME, PythonArguments()), "<|python_start|>", "<|python_end|>")
    ),
    "qwen3_coder": _calls(_function_tags("tool_call", padding="\n"), _HERMES_CALL),
    "seed_oss": ChatFormat(
        reasoning=ReasoningFormat("<seed:think>", "</seed:think>"),
        calls=(_function_tags("seed:tool_call", padding=""),),
    ),
    "solar_open": ChatFormat(
        reasoning=ReasoningFormat("<|think|>", "<|end|>"),
        calls=(
            CallForm(
                (
                    "<|tool_call:begin|>",
                    ID,
                    "<|tool_call:name|>",
                    NAME,
                    "<|tool_call:args|>",
                    JSON,
                    "<|tool_call:end|>",
                ),
                start="<|tool_calls|>",
            ),
        ),
        text_starts=("<|content|>",),
        text_ends=("<|end|>", "<|calls|>"),
        message_start="<|begin|>assistant",
    ),
    "step3": _step3(),
    "xing4_0": _calls(_key_value_tags("tool_call", gap="", prefix="param"), _HERMES_CALL),
    "zyphra_xml": _calls(_function_tags("zyphra_tool_call", padding="\n")),
}
