from cvops.backends import focal_loss
from cvops.backends.cpu import backend, launch

focal_loss.register(backend, launch)
