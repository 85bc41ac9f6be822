"""SmolVLM and others in the Idefics3 layout: a vision stage, and a thinker that sees."""

from stages.smolvlm.spec import specs

__all__ = ["specs"]
