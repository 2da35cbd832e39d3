"""Pastes the docs' commands into a shell one by one, and prints what the mock engines were sent.

It runs in namespaces of its own, so the ports and /dev/shm are private.
"""

import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from support.programs import CLI, wait_for

posts = []


class Engine(BaseHTTPRequestHandler):
    def do_POST(self):
        posts.append(f"{self.path} {self.rfile.read(int(self.headers['Content-Length'])).decode()}")
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"success": true}')


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    os.environ |= {"PATH": f"{Path(CLI).parent}:{os.environ['PATH']}", "TRAINER": "127.0.0.1"}
    subprocess.run(["mount", "-t", "tmpfs", "none", "/dev/shm"], check=True)
    for port in (8000, 30000):
        server = ThreadingHTTPServer(("127.0.0.1", port), Engine)
        threading.Thread(target=server.serve_forever, daemon=True).start()
    for command in filter(None, re.split(r"(?<!\\)\n", Path("commands").read_text())):
        process = subprocess.Popen(["bash", "-c", command], stdout=subprocess.PIPE, text=True)
        if re.search(r"^weightpulse serve|--follow", command):
            assert process.stdout.readline(), command
        else:
            process.communicate()
            assert process.returncode == 0, command
    wait_for(lambda: len(posts) >= 5)
    print("\n".join(posts))
