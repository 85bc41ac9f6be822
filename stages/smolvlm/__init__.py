"""Pictures and video, for a thinker in the Idefics3 layout."""
