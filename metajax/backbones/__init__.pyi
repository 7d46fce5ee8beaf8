from .backbone import Backbone as Backbone
from .hub import DEFAULT as DEFAULT
from .hub import load as load
