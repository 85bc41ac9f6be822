"""Sound, pictures and video, in and out.

`__init__.pyi` lists the public names. Each is imported when first used, so a stage pays only for what it needs.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
