"""Sends requests and control calls to the engines, and routes their output back."""
