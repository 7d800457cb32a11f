from cvops.backends import upfirdn2d
from cvops.backends.cuda import backend, launch

upfirdn2d.register(backend, launch)
