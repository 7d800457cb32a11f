from cvops.backends import tin_shift
from cvops.backends.cpu import backend, launch

tin_shift.register(backend, launch)
