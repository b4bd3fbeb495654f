"""Everything that is derived from the Scapy layers. `python -m prism.wire.generate` rewrites it.

Each module here, `schema` apart, has an `outputs()` that maps paths in the repository to text.
"""

import importlib
import pkgutil


def generated_files() -> dict[str, str]:
    files: dict[str, str] = {}
    for module in pkgutil.iter_modules(__path__):
        if module.name not in ("schema", "__main__"):
            files |= importlib.import_module(f"{__name__}.{module.name}").outputs()
    return files
