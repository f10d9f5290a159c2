"""The running collector: OTLP over HTTP and gRPC in front, one writer and its upkeep behind."""
