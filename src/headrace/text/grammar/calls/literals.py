"""Builds grammar nodes for the fixed text of a chat format."""

from collections.abc import Mapping

from headrace.text.grammar.regex import read_regex
from headrace.text.grammar.tags import MarkerBuilder
from headrace.text.grammar.tree import Alternatives, Node, concat, literal, optional


class Literals(MarkerBuilder):
    """Adds the whitespace around markers, which differs between models that share a format.

    A *gap* is a place where the format has whitespace. The model may write that whitespace, none, or another usual
    amount. The amount is bounded, so that a model cannot write whitespace forever.
    """

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        super().__init__(special_tokens)
        self._lenient: dict[str, Node] = {}

    def gap(self, written: str) -> Node:
        # Where the format writes a space, as in JSON, the model may indent a new line.
        usual = read_regex(r" |\n {0,12}" if " " in written else r" |\n\n?")
        return optional(Alternatives([usual, literal(written)]))

    def lenient(self, text: str) -> Node:
        """Returns a node for `text`, with a gap at each edge that has whitespace, unless that may part two words."""
        if text not in self._lenient:
            before, core, after = text.partition(text.strip()) if text.strip() else (text, "", "")
            marker = [self.marker(core)] if core else []
            self._lenient[text] = concat([*self._space(before, core[:1]), *marker, *self._space(after, core[-1:])])
        return self._lenient[text]

    def _space(self, written: str, neighbour: str) -> list[Node]:
        if not written:
            return []
        return [literal(written) if neighbour.isalnum() else self.gap(written)]
