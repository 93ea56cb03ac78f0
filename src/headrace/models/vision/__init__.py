"""Families that read images: each is a text family with a vision tower."""
