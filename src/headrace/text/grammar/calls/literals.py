"""Builds grammar nodes for the fixed text of a chat format."""

from collections.abc import Mapping

from headrace.text.grammar.regex import read_regex
from headrace.text.grammar.tags import MarkerBuilder
from headrace.text.grammar.tree import Alternatives, Concat, Node, concat, literal, optional


class Literals(MarkerBuilder):
    """Adds the whitespace around markers, which differs between models that share a format.

    A *gap* is a place where the format has whitespace. The model may write that whitespace, none, or another usual
    amount. The amount is bounded, so that a model cannot write whitespace forever.
    """

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        super().__init__(special_tokens)
        self._usual_space = read_regex(r" |\n\n?|\n {1,12}")
        self._lenient: dict[str, Node] = {}

    def gap(self, written: str = "") -> Node:
        return optional(Alternatives([self._usual_space, literal(written)]) if written else self._usual_space)

    def lenient(self, text: str) -> Node:
        """Returns a node for `text`, with a gap at each edge that has whitespace."""
        if text not in self._lenient:
            before, core, after = text.partition(text.strip()) if text.strip() else (text, "", "")
            gaps = [[self.gap(space)] if space else [] for space in (before, after)]
            self._lenient[text] = concat([*gaps[0], *([self.marker(core)] if core else []), *gaps[1]])
        return self._lenient[text]

    def text_before(self, closer: str, excludes: tuple[str, ...], matches: tuple[Node, ...]) -> Node:
        """Returns a node for text that ends at the first `closer`, which the node includes.

        Whitespace at the start of `closer` belongs to the text if there are no `matches`, and is otherwise required.
        """
        marker = closer.rstrip() if matches else closer.strip()
        # The text must not contain the closer, or a parser would end the text there.
        excludes = (closer.strip(), *excludes) if matches else excludes
        text = self.text_until(excludes, marker, len(marker), matches)
        return Concat([text, self.lenient(closer[len(closer.rstrip()) :])])
