"""What a child interpreter needs to run this package."""

import os
import sys


def child_environment() -> dict[str, str]:
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        # FlashInfer runs ninja, which is not on the PATH where the virtual environment is not activated.
        "PATH": os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)]),
    }
