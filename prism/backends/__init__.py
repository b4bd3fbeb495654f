"""What adds a switch's numbers. Each module here is one back end, and has a `create()`."""

import importlib
import pkgutil

from prism.errors import InputError
from prism.protocol.backend import Backend


def backend_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]


def check_backend(name: str) -> str:
    if name not in backend_names():
        raise InputError(f"there is no back end {name!r}: choose {', '.join(backend_names())}")
    return name


def create_backend(name: str) -> Backend:
    backend: Backend = importlib.import_module(f"{__name__}.{check_backend(name)}").create()
    return backend
