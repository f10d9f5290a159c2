"""Starts Phoenix, in the peers' environment, without its gRPC port: that one cannot be kept to loopback."""

import sys

from phoenix.server.grpc_server import GrpcServer
from phoenix.server.main import main


async def stay_closed(self) -> None:
    pass


if __name__ == "__main__":
    GrpcServer.__aenter__ = stay_closed
    sys.argv[1:] = ["serve"]
    main()
