from .cloze import ClozeEncoder as ClozeEncoder
from .conv4 import Conv4 as Conv4
from .mlp import MLP as MLP
