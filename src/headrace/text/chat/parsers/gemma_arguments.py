"""What the grammar of Gemma 4's tool arguments shares with their parser."""

from typing import Final

from headrace.text.chat.formats import writer

QUOTE: Final = '<|"|>'
sorted_keys: Final = writer.sorted_keys
