"""The hook through which a document finds the code that presents it.

That code lives with the document's command, above `results` and `report`, which must not import it. The package's
`__init__` sets the hook, so it is there in any process that holds a document, even one that only unpickled it.
"""

from collections.abc import Callable
from typing import Any

of_kind: Callable[[str], Any]  # returns a `Presentation`
