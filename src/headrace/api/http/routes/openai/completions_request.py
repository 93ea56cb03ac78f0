"""The request of `/v1/completions`."""

from typing import ClassVar

from headrace.api.http.routes.openai.request import OpenAIRequest
from headrace.core.errors import InvalidRequestError
from headrace.service.protocol.call import LogprobRequest, PromptSource
from headrace.service.protocol.parsing import token_lists
from headrace.service.protocol.unimplemented_fields import COMPLETIONS, INPUTS, OPENAI, SAMPLING


class CompletionRequest(OpenAIRequest, kw_only=True):
    unimplemented_fields: ClassVar = INPUTS | SAMPLING | OPENAI | COMPLETIONS

    prompt: str | list[str | int | list[int]]
    suffix: str = ""  # the text that follows the completion, which asks for fill-in-the-middle
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: int | bool | None = None

    def sources(self) -> tuple[list[PromptSource], bool]:
        """Returns the prompts, and whether they came as a batch."""
        if isinstance(self.prompt, str):
            return [self.prompt], False
        if self.prompt and isinstance(self.prompt[0], str):
            texts: list[PromptSource] = [item for item in self.prompt if isinstance(item, str)]
            if len(texts) == len(self.prompt):
                return texts, True
        sequences, batch = token_lists("prompt", self.prompt)
        return [*sequences], batch

    def fim_prefix(self, sources: list[PromptSource]) -> str:
        """Returns the text that goes in front of the completion, for a request with a `suffix`."""
        conflicts = {
            "echo": self.echo,
            "session_params": self.session_params,
            "add_special_tokens": not self.add_special_tokens,
        }
        for name, is_set in conflicts.items():
            if is_set:
                raise InvalidRequestError(f"With a `suffix`, `{name}` must have its default value.", name)
        if len(sources) != 1 or not isinstance(sources[0], str):
            raise InvalidRequestError("With a `suffix`, `prompt` must be one text.", "prompt")
        return sources[0]

    def _adds_special_tokens(self) -> bool:
        return self.add_special_tokens

    def logprob_request(self) -> LogprobRequest:
        if self.logprobs is None or self.logprobs is False:
            return LogprobRequest()
        return LogprobRequest(enabled=True, top=int(self.logprobs), start=0 if self.echo else -1)
