"""OpenAI's Responses API.

A request's input and a response's output are lists of "items", such as messages, tool calls and tool outputs. `stored`
fetches the items that a request only refers to, `items` converts items to chat messages, and `tools` converts the tools
to functions. `writer` turns the model's answer back into items, and `compaction` and `truncation` shorten a
conversation.
"""
