"""The operators, one family a file. Importing a file registers its records."""

import importlib
import pkgutil

from ..registry import operators

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)


# Each element of the result depends only on the elements at the same position.
ELEMENTWISE = operators(lambda rule: rule.elementwise)
BROADCASTING = operators(lambda rule: rule.elementwise == "broadcasting")
RESHAPES = operators(lambda rule: rule.reshapes)
