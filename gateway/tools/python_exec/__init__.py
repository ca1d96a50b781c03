"""`python_exec`: a check that refuses early, and two sandboxes, bubblewrap and Monty, that are the boundary.

The code runs as the gateway's user, in a user namespace. Root ignores the limit on processes, so a root gateway uses a
different unprivileged user for each workspace. That user owns the files during the call, and keeps them if the gateway
is killed meanwhile.

The sandbox does not stop:

- An exploit of the kernel, or of Monty, which has no namespace around it. For tenants who are hostile to each other,
  also run the gateway in a virtual machine.
- Reads of secrets that are kept in `site-packages` or under `/usr/lib`.
- A brief overshoot of memory or of the quota, which are measured ten times a second. What was written stays, and later
  code can only delete until there is room. To count deleted files that are still open, a root gateway needs
  `CAP_SYS_PTRACE`, which Docker withholds by default.
- Use of the processor until the time limit, by up to `max_concurrent` calls in each worker.
- Calls of any tool that the caller may use, with the usual checks. While one waits for approval, the code's other
  threads run on with its clock stopped, in up to `max_waiting` more sandboxes for each key and worker.
"""

from gateway.tools.python_exec.settings import PythonExecSettings
from gateway.tools.python_exec.tool import PythonExec

__all__ = ["PythonExec", "PythonExecSettings"]
