"""How an error that mentions request fields is put in an API's own terms."""

import msgspec

from headrace.core.errors import Field, InvalidRequestError
from headrace.core.messages import Aborted
from headrace.text.grammar.limits import invalid_grammar


def test_every_field_is_renamed_and_can_be_renamed_again():
    error = InvalidRequestError((Field("text"), " leaves no room for ", Field("max_new_tokens"), "."), "max_new_tokens")
    renamed = error.with_field_names({"text": "prompt"}).with_field_names({"max_new_tokens": "max_tokens"})
    assert (renamed.message, renamed.field) == ("`prompt` leaves no room for `max_tokens`.", "max_tokens")


def test_an_error_from_the_engine_keeps_its_field_and_quoted_text_is_not_renamed():
    error = invalid_grammar("ebnf", "the rule `text` is not defined")
    sent = msgspec.msgpack.encode(Aborted(error.message, error.status, parts=error.parts))
    received = InvalidRequestError(msgspec.msgpack.decode(sent, type=Aborted).parts)
    renamed = received.with_field_names({"ebnf": "grammar", "text": "prompt"})
    assert (renamed.message, renamed.field) == ("`grammar` cannot be used: the rule `text` is not defined.", "grammar")
