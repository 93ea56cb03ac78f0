"""How a stream in one of OpenAI's APIs ends the arguments of a call that was cut short or is malformed."""

from typing import Final

# Some clients, such as LangChain, close the open strings and brackets of unfinished arguments, and then run the call
# whatever the finish reason says. They give up at brackets that do not match. One of these two pairs is outside any
# string, wherever the arguments broke off.
BROKEN_ARGUMENTS: Final = '"{]"{]'
