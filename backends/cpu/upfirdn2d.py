from cvops.backends import upfirdn2d
from cvops.backends.cpu import backend, launch

upfirdn2d.register(backend, launch)
