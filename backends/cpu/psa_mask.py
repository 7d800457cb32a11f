from cvops.backends import psa_mask
from cvops.backends.cpu import backend, launch

psa_mask.register(backend, launch)
