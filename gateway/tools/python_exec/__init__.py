"""`python_exec`: a check that refuses early, and two sandboxes, bubblewrap and Monty, that are the boundary."""

from gateway.tools.python_exec.settings import PythonExecSettings
from gateway.tools.python_exec.tool import PythonExec

__all__ = ["PythonExec", "PythonExecSettings"]
