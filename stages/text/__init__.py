"""What every talker that reads text shares: the words of a text, without its Markdown, HTML and LaTeX."""

from stages.text.prose import Prose

__all__ = ["Prose"]
