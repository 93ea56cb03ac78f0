"""The request types and limits that every API shares."""
