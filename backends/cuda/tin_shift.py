from cvops.backends import tin_shift
from cvops.backends.cuda import backend, launch

tin_shift.register(backend, launch)
