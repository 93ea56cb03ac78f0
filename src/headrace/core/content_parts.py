"""Reads the content parts that hold only text, in OpenAI's, Anthropic's and Mistral's forms."""

from typing import Final

# The types of part that `part_text` or `part_reasoning` reads, or that hold nothing readable.
TEXT_PART_TYPES: Final = (
    "text",
    "input_text",
    "output_text",
    "refusal",
    "search_result",
    "document",
    "thinking",
    "redacted_thinking",
)


def part_text(part: object) -> str | None:
    """Returns the text that stands for a part in the prompt, or None if the part is incomplete or is not text."""
    fields = part if isinstance(part, dict) else {}
    match fields:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "search_result", "content": content}:
            return _with_heading(_plain_text(content), Title=fields.get("title"), Source=fields.get("source"))
        case {
            "type": "document",
            "source": {"type": "text", "data": content} | {"type": "content", "content": content},
        }:
            return _with_heading(_plain_text(content), Title=fields.get("title"), Context=fields.get("context"))
    return None


def part_reasoning(part: object) -> str | None:
    """Returns the reasoning in a `thinking` part, or None for any other part."""
    match part:
        case {"type": "thinking", "thinking": content}:
            return _plain_text(content)
        case {"type": "redacted_thinking"}:
            return ""  # Only Anthropic can decrypt it.
    return None


def _plain_text(content: object) -> str | None:
    """Returns a string as it is, and joins a list of `text` parts."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else None
    texts = [part.get("text") if isinstance(part, dict) else None for part in content]
    return "\n".join(map(str, texts)) if all(isinstance(text, str) for text in texts) else None


def _with_heading(text: str | None, **fields: object) -> str | None:
    heading = (f"{label}: {value}" for label, value in fields.items() if value)
    return None if text is None else "\n".join((*heading, text))
