"""PD disaggregation: a prefill worker computes a request's prompt, and a decode worker generates its output.

The gateway sends the request to both workers with the same bootstrap room. Each copy is the other's peer request.
"""
