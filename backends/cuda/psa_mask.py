from cvops.backends import psa_mask
from cvops.backends.cuda import backend, launch

psa_mask.register(backend, launch)
