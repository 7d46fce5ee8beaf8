"""Fast, functional meta-learning and few-shot learning in JAX.

The public names are listed in `__init__.pyi`, and each is imported on first use.
"""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from typing import Any

import lazy_loader

# The folders are the layers. Users see one flat set of modules, which live in those folders.
_HOMES = {
    "adapters": "core.adapters",
    "augment": "data.augment",
    "backbones": "runs.backbones",
    "callbacks": "training.callbacks",
    "classifier": "apps.classifier",
    "experiments": "apps.experiments",
    "gradients": "core.gradients",
    "learners": "methods",
    "losses": "core.losses",
    "metrics": "core.metrics",
    "optimizers": "methods.optimizers",
    "plots": "apps.plots",
    "recipes": "runs",
    "rules": "core.rules",
    "soft": "methods.soft",
}


class _PublicModules(MetaPathFinder, Loader):
    """Makes `import metajax.losses` give the module `metajax.core.losses`, and so on."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, public, *inside = [*name.split("."), ""]
        if package != __name__ or public not in _HOMES:
            return None
        return ModuleSpec(name, self, loader_state=".".join([package, _HOMES[public], *inside[:-1]]))

    def exec_module(self, module: Any) -> None:
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


sys.meta_path.insert(0, _PublicModules())
_lazily, _, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = sorted({*_names, *_HOMES} - {"runs"})


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}") if name in _HOMES else _lazily(name)
