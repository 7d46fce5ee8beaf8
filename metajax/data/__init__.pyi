from .catalogue import examples as examples
from .catalogue import load as load
from .classes import Classes as Classes
from .classes import Dataset as Dataset
from .classes import from_arrays as from_arrays
from .sampling import episodes as episodes
from .sinusoid import sinusoids as sinusoids
