"""Runs a multi-page document as a chain of page groups. Only a server with an image model imports this.

A page group is the pages that go into one request. The API calls it a window.
"""
