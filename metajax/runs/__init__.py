"""Methods by name, with good settings for each kind of data. The command line is a thin layer over this."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
