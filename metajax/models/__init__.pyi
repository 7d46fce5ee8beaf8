from .cloze import ClozeEncoder as ClozeEncoder
from .conv4 import Conv4 as Conv4
from .mlp import MLP as MLP
from .resnet12 import ResNet12 as ResNet12
from .wrappers import in_bfloat16 as in_bfloat16
from .wrappers import starting_from as starting_from
from .wrappers import with_adapters as with_adapters
from .wrappers import with_head as with_head
