"""SmolVLM and others in the Idefics3 layout: a vision encoder, and a thinker that takes its embeddings."""

from stages.smolvlm.spec import specs

__all__ = ["specs"]
