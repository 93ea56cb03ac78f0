"""The tokens that give a chat prompt its structure, which is all that the engine knows of chats."""

from typing import Final

from msgspec import Struct


class ChatMarkers(Struct, frozen=True):
    """Tells where a later prompt is likely to diverge from this one, so that a recurrent state is saved there.

    The markers are looked for among a prompt's token ids. They therefore also work for a client or a gateway that
    applies the chat template itself.
    """

    messages: frozenset[int] = frozenset()  # the tokens that may begin or end a message
    reasoning: dict[int, int] = {}  # each token that begins reasoning, and the token that ends it
    message_ends: frozenset[int] = frozenset()  # those of `messages` that are known to end one: the EOS tokens


NO_MARKERS: Final = ChatMarkers()
