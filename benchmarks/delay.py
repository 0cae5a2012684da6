"""A relay on loopback that holds every byte back, as a long link would: `python delay.py PORT SECONDS`."""

import socket
import sys
import threading
import time
from contextlib import suppress
from queue import SimpleQueue


def carry(source: socket.socket, sink: socket.socket, seconds: float) -> None:
    waiting: SimpleQueue[tuple[float, bytes]] = SimpleQueue()

    def deliver() -> None:
        with suppress(OSError):
            while (item := waiting.get())[1]:
                time.sleep(max(0, item[0] - time.monotonic()))
                sink.sendall(item[1])
            sink.shutdown(socket.SHUT_WR)

    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    threading.Thread(target=deliver, daemon=True).start()
    with suppress(OSError):
        while data := source.recv(1 << 20):
            waiting.put((time.monotonic() + seconds, data))
    waiting.put((0, b""))


def relay(listener: socket.socket, port: int, round_trip: float) -> None:
    while True:
        near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for pair in ((near, far), (far, near)):
            threading.Thread(target=carry, args=(*pair, round_trip / 2), daemon=True).start()


if __name__ == "__main__":
    server = socket.create_server(("127.0.0.1", 0))
    print(server.getsockname()[1], flush=True)
    threading.Thread(target=relay, args=(server, int(sys.argv[1]), float(sys.argv[2])), daemon=True).start()
    sys.stdin.read()
