"""HTTP/1.1 connections: parsing, deadlines and limits, below the ASGI application."""
