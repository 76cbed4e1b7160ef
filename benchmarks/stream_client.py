"""Reads many streams at once, as eagerly and as cheaply as it can, and prints what it counted.

    python benchmarks/stream_client.py PORT PATH STREAMS TOKENS

It is the client of host_work.py. It parses nothing until the streams have ended, so that it keeps
up with the server, and the server has to wake it as it would a client that waits for each token.
"""

import json
import selectors
import socket
import sys


def request(path: str, index: int, tokens: int) -> bytes:
    prompt = f"Tell story number {index}." + " Go on." * (index % 16)
    body = {"max_tokens": tokens, "ignore_eos": True, "stream": True}
    body["stream_options"] = {"include_usage": True}
    if "chat" in path:
        body["messages"] = [{"role": "user", "content": prompt}]
    else:
        body["prompt"] = prompt
    data = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
    return f"{head}content-length: {len(data)}\r\n\r\n{data}".encode()


def read_all(port: int, requests: list[bytes]) -> list[list[bytes]]:
    """For each request, what each read from its socket gave."""
    selector, replies = selectors.DefaultSelector(), [[] for _ in requests]
    for data, reads in zip(requests, replies, strict=True):
        connection = socket.create_connection(("127.0.0.1", port))
        connection.sendall(data)
        selector.register(connection, selectors.EVENT_READ, reads)
    while selector.get_map():
        for key, _ in selector.select():
            if data := key.fileobj.recv(1 << 16):
                key.data.append(data)
            else:
                selector.unregister(key.fileobj).fileobj.close()
    return replies


def main() -> None:
    port, path, streams, length = sys.argv[1:]
    replies = read_all(int(port), [request(path, i, int(length)) for i in range(int(streams))])
    events = tokens = 0
    for reads in replies:
        lines = b"".join(reads).split(b"\n")
        *chunks, last = (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))
        events += sum(len(chunk["choices"]) for chunk in chunks)
        tokens += last["usage"]["completion_tokens"]
    print(json.dumps({"tokens": tokens, "events": events, "reads": sum(map(len, replies))}))


if __name__ == "__main__":
    main()
