"""A real terminal to run a command in."""

import os
import select
import struct

import pytest

fcntl, pty, termios = map(pytest.importorskip, ("fcntl", "pty", "termios"))


class Terminal:
    def __init__(self, command):
        self.pid, self.end = pty.fork()
        if not self.pid:
            fcntl.ioctl(0, termios.TIOCSWINSZ, struct.pack("4H", 24, 91, 0, 0))
            os.execvpe(command[0], command, os.environ | {"TERM": "xterm", "PS1": "shell> "})
        self.seen = self.unread = b""

    def expect(self, text):
        while text not in self.unread:
            assert select.select([self.end], [], [], 60)[0], self.seen
            data = os.read(self.end, 999)
            self.seen, self.unread = self.seen + data, self.unread + data
        self.unread = self.unread.partition(text)[2]

    def type(self, keys):
        os.write(self.end, keys)

    def resize(self, columns):
        fcntl.ioctl(self.end, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))

    def echoes(self):
        return bool(termios.tcgetattr(self.end)[3] & termios.ECHO)

    def status(self):
        try:
            self.expect(b"the end of the stream")
        except OSError:
            os.close(self.end)
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
