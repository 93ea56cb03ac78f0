"""The API's description of itself. Nothing imports it until `/openapi.json` is asked for."""
