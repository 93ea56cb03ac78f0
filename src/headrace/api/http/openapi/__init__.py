"""Builds the OpenAPI document. Nothing imports this package until `/openapi.json` is requested."""
