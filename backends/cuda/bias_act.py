from cvops.backends import bias_act
from cvops.backends.cuda import backend, launch

bias_act.register(backend, launch)
