"""Prints each cache event that a server publishes as a line of JSON, as libzmq receives it."""

import json
import sys

import msgspec
import zmq


def main() -> None:
    socket = zmq.Context().socket(zmq.SUB)
    socket.subscribe(b"kv@")
    port = socket.bind_to_random_port("tcp://127.0.0.1")
    print(f"tcp://127.0.0.1:{port}", flush=True)
    while True:
        topic, sequence, payload = socket.recv_multipart()
        for event in msgspec.msgpack.decode(payload)[1]:
            json.dump({"topic": topic.decode(), "sequence": int.from_bytes(sequence, "big"), **event}, sys.stdout)
            print(flush=True)


if __name__ == "__main__":
    main()
