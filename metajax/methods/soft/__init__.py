"""'Less than one'-shot learning (Sucholutsky and Schonlau 2021): more classes than examples, by soft labels."""

from metajax.methods.soft import constructions
from metajax.methods.soft.knn import Prototypes, soft_knn, to_hard, to_probabilistic
from metajax.methods.soft.learned import learn_prototypes

__all__ = ["Prototypes", "constructions", "learn_prototypes", "soft_knn", "to_hard", "to_probabilistic"]
