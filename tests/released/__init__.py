"""What release 0.1.0 offered, as cases that use public calls only. `test_released.py` replays them.

The record in `stored/released/` is what these cases gave on the release itself. With the release checked out in
RELEASE and this repository in REPO, it is made by:

    cd RELEASE && PYTHONPATH=RELEASE:REPO/tests python -m released [CASE ...]

Naming cases records those alone. Record only from the release, or the test will compare later code with itself.
The three run folders beside the record were trained once by the release, and are trained again only if missing.
"""

from released import calls, commands, surface
from released.record import CASES, STORED

__all__ = ["CASES", "STORED", "calls", "commands", "surface"]
