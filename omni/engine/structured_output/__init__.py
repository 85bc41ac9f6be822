"""Replies that follow a JSON schema, a regex or a tool call."""
