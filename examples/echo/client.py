"""A blocking echo client: python client.py endpoints.toml TEXT [URL]"""

import sys

import rdmacm_core as rdma


def main(path: str, text: str, url: str | None = None) -> None:
    config = rdma.load_config(path)["echo"]
    with rdma.connect(url or config, config=config) as connection:
        connection.send(text.encode())
        reply = bytes(connection.recv(timeout=10)).decode()
        print(f"{reply!r} came back over {connection.backend} {connection.transport}")


if __name__ == "__main__":
    main(*sys.argv[1:])
