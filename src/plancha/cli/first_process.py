"""Running as a container's first process, on which signals have no default effect."""

import os
import signal

_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}


def leave_pid_1() -> None:
    """Go on in a child, while the first process passes signals on and reaps orphans.

    A handler would not do, as Python runs one only once a native call has returned.
    """
    if os.getpid() != 1:
        return
    awaited = _PASSED_ON | {signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it came ignored, it would never be sent
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    if not (child := os.fork()):
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return
    while True:
        received = signal.sigwaitinfo(awaited)
        # A positive code is the kernel's, and a terminal's Ctrl-C has reached the child already.
        if received.si_signo in _PASSED_ON and received.si_code <= 0:
            os.kill(child, received.si_signo)
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG):
            if ended.si_pid == child:
                os._exit(ended.si_status + (0 if ended.si_code == os.CLD_EXITED else 128))
