"""AutoAssign in JAX, and `oom_guard`, an out-of-memory fallback for any JAX code.

The names in __init__.pyi are the public interface; every submodule is private. Each name is imported on
first use, so that `oom_guard` loads nothing but JAX, and the command line starts quickly.
"""

import ast as _ast
import importlib as _importlib
import pkgutil as _pkgutil

_MODULE_OF = {
    name.name: statement.module
    for statement in _ast.parse(_pkgutil.get_data(__name__, "__init__.pyi")).body
    for name in statement.names
}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
