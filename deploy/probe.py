"""A container's health check: exits with 0 if the party of $CAPC_CONFIG is serving."""

import os
import sys

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from capc.party.config import FILE, Config

address = Config.load(os.environ.get("CAPC_CONFIG", FILE)).health
if not address:
    sys.exit('set health = "127.0.0.1:7444" in party.toml')
address = address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")
with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
    try:
        status = HealthStub(channel).Check(HealthCheckRequest(), timeout=5).status
    except grpc.RpcError:
        sys.exit(f"no answer from {address}")
sys.exit(0 if status == HealthCheckResponse.SERVING else "not serving")
