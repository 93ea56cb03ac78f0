"""The chat loop: reads each message, and either runs it as a command or sends it to the model."""

import asyncio
import re
from typing import Final

from headrace.clients.chat.answer import Answer, ContextFullError
from headrace.clients.chat.commands import COMMANDS, CommandError
from headrace.clients.chat.conversation import ChatHistory
from headrace.clients.chat.keyboard import Keyboard
from headrace.clients.chat.screen import Screen
from headrace.clients.connection import ModelConnection, ServerError, connect
from headrace.clients.remote import Remote
from headrace.config.model_args import ModelArgs
from headrace.core.errors import HeadraceError

_COMMAND: Final = re.compile(r"(/\w+|/\?)(?:\s+(.*))?", re.DOTALL)  # a path such as /usr/bin does not match
_MAKE_ROOM: Final = "/trim makes room, and /clear starts afresh"


def run_chat(target: Remote | ModelArgs, conversation: ChatHistory, once: bool) -> bool:
    """Runs the chat, and returns whether it succeeded.

    An interactive chat counts as a success even if some questions failed, because its user has seen each error.
    """
    screen, keyboard = Screen(), Keyboard()
    if isinstance(target, ModelArgs):
        screen.hint(f"Loading {target.model_path}")
    with connect(target) as (connection, runner):
        models = runner.run(connection.models())
        if not models and "model" not in conversation.fields:
            raise HeadraceError(f"{connection.name} lists no model. Name one with --model.")
        model = conversation.fields.setdefault("model", models[0] if models else "")
        session = _ChatSession(connection, runner, conversation, screen)
        if once:
            session.ask_once(keyboard.read_all())
            return True
        if keyboard.interactive:
            screen.note(f"Chatting with {connection.quote(model)}. /help lists the commands, and Ctrl-D leaves.")
        return session.run(keyboard) or keyboard.interactive


class _ChatSession:
    """Runs commands and sends questions for one conversation, and turns errors into advice for the user."""

    def __init__(
        self, connection: ModelConnection, runner: asyncio.Runner, conversation: ChatHistory, screen: Screen
    ) -> None:
        self._connection = connection
        self._runner = runner
        self._conversation = conversation
        self._screen = screen

    def run(self, keyboard: Keyboard) -> bool:
        screen, succeeded = self._screen, True
        while True:
            try:
                if (message := keyboard.message()).strip() in ("/exit", "/quit"):
                    return succeeded
                self._handle(message)
            except EOFError:
                if keyboard.interactive:
                    screen.note("")
                return succeeded
            except KeyboardInterrupt:
                if not keyboard.interactive:
                    raise
                screen.interrupted()
            except (ServerError, CommandError) as error:
                succeeded = False
                screen.problem(self._with_advice(error))

    def ask_once(self, question: str) -> None:
        if not question.strip():
            raise HeadraceError("--once found no message on the standard input.")
        try:
            self._ask(question.strip("\n"))
        finally:
            self._screen.end()

    def _handle(self, message: str) -> None:
        command = _COMMAND.fullmatch(message.strip())
        if command is None:
            if message.strip():
                self._ask(message[1:] if message.startswith("//") else message)
        elif command[1] == "/retry":
            if (question := self._conversation.pop_question()) is None:
                raise CommandError("There is nothing to retry.")
            self._ask(question)
        elif handler := COMMANDS.get(command[1]):
            self._screen.note(handler(self._conversation, command[2] or ""))
        else:
            raise CommandError(f"{command[1]} is not a command. /help lists them.")

    def _ask(self, question: str) -> None:
        conversation, answer = self._conversation, Answer(self._connection, self._screen)
        try:
            self._runner.run(answer.stream(conversation.body(question)))
        finally:  # the history keeps exactly the part of the answer that the user saw
            conversation.record(question, answer.text)
        self._screen.end()
        if answer.finish_reason == "length":
            self._screen.note(self._truncation_note(answer), "yellow")
        self._screen.hint(answer.timings() + "\n")

    def _truncation_note(self, answer: Answer) -> str:
        limit = self._conversation.fields.get(self._conversation.limit_field or "")
        if isinstance(limit, int) and answer.usage.completion_tokens in (None, 0, limit):
            return f"The answer was cut at its limit of {limit:,} tokens."
        return f"The answer was cut: the context is full, or the server allows no more. {_MAKE_ROOM}."

    def _with_advice(self, error: HeadraceError) -> str:
        if not isinstance(error, ContextFullError):
            return f"{error}\n/retry asks again." if isinstance(error, ServerError) else str(error)
        remedies = ["/trim forgets older turns"] if self._conversation.turns else []
        if name := self._conversation.limit_field:
            remedies.insert(0, f"/set {name} lifts the limit that keeps room for the answer")
        if not remedies:
            return f"{error}\nShorten the message, or the system prompt."
        return f"{error}\n{', and '.join(remedies)}. Then /retry asks again."
