import flax.linen as nn
import gains

import bertgpt


class Smooth(nn.Module):
    size: int = 2

    @nn.compact
    def __call__(self, x, context):
        return gains.GAIN * nn.Dense(x.shape[-1])(bertgpt.look_back(x, self.size, context).mean(2))
