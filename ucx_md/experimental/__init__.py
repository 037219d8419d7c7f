"""These features have not run on hardware. Any of them may change or go in any release."""

from ucx_md.experimental._multicast import Multicast, multicast

__all__ = ["Multicast", "multicast"]
Multicast.__module__ = multicast.__module__ = __name__
