"""OpenAI's HTTP protocol, as a translation of the one event stream."""
